"""TIGER (Rajput et al., 2023, arXiv:2305.05065)."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from soda_jax.errors import require
from soda_jax.kernels.distributions import compute_cross_entropy
from soda_jax.objectives.forward import Forward, Loss, masked_mean


def _get_soft_codes(
    forward: Forward,
) -> tuple[Int[Array, "target level candidate"], Float[Array, "target level candidate"]]:
    """Return the candidates' codes, and their probabilities given the target's earlier codes."""
    ids, batch, stride = forward.catalogue.ids, forward.batch, forward.model.backbone.group_count
    assert batch.soft_items is not None and batch.soft_probabilities is not None
    codes = ids[batch.soft_items.reshape(len(forward.targets), -1)].mT
    match_mask = codes == ids[forward.targets][..., None]
    levels = np.arange(ids.shape[1])
    prefix_mask = (levels < levels[:, None]) & (levels % stride == levels[:, None] % stride)
    weights = batch.soft_probabilities.reshape(len(codes), 1, -1) * jnp.all(
        match_mask[:, None] | ~prefix_mask[..., None], axis=2
    )
    return codes, weights / jnp.maximum(jnp.sum(weights, axis=-1, keepdims=True), 1e-30)


class NextItem(Loss):
    """Cross-entropy of the target's codes + `z_loss * logsumexp(logits)^2`, a mean over tokens.

    In distillation, a level's label is the teacher's distribution of that code, given the drawn
    target's earlier codes. That has the same expectation as the drawn code, and less variance.
    """

    z_loss: float = 0.0
    temperature: float = 1.0
    """Divides the logits, in training only. Below 1, this is LETTER's ranking-guided loss."""

    needs = ()

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        ids, losses = forward.catalogue.ids[forward.targets], []
        # One block of equally wide levels compiles faster than each by itself.
        blocks = [x[:, None] for x in forward.decoded.level_logits] or [forward.logits]
        soft_codes = None if forward.batch.soft_items is None else _get_soft_codes(forward)
        for first_level, block in enumerate(blocks):
            levels = slice(first_level, first_level + block.shape[1])
            logits = block * (1 / self.temperature)
            code_losses, log_z = compute_cross_entropy(logits, ids[:, levels])
            if soft_codes is not None:
                codes, weights = (x[:, levels] for x in soft_codes)
                code_losses = log_z - jnp.sum(weights * jnp.take_along_axis(logits, codes, -1), -1)
            losses.append(code_losses + self.z_loss * log_z**2)
        return masked_mean(jnp.mean(jnp.concatenate(losses, axis=1), axis=-1), forward.real)

    def check_settings(self) -> None:
        require(self.temperature > 0, "NextItem.temperature is 0; set it above 0.")


class Reconstruction(Loss):
    """The RQ-VAE's loss, as a mean over the batch's distinct targets:

    `|Dec(q) - z|^2 + sum_l (|sg(v_l) - q_l|^2 + commitment * |v_l - sg(q_l)|^2)`

    Squares are summed over dimensions. With means, the quantization terms would outweigh the first
    and collapse the codebooks.
    """

    commitment: float = 0.25

    needs = ("quantization",)

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        quantization = forward.quantization
        errors = forward.reconstructions - forward.catalogue.vectors[forward.targets]
        losses = jnp.sum(errors**2, axis=-1) + quantization.codebook_error
        losses += self.commitment * quantization.commitment_error
        return masked_mean(losses, forward.distinct_mask)
