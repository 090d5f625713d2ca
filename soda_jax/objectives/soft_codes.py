"""Soft assignments as the decoder's targets."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from soda_jax.errors import require
from soda_jax.kernels.distributions import compute_cross_entropy
from soda_jax.kernels.reductions import reduce_row_sum
from soda_jax.objectives.forward import Forward, Loss, compute_level_entropies, masked_mean


class SoftCodeTargets(Loss):
    """`-sum_k p_lk log softmax(logits_l)_k`, as a mean over tokens.

    `p_l` is the target item's soft assignment at a quantized level, and one-hot for a collision
    token. The decoder is still teacher-forced on hard codes. Added to `NextItem`, this is label
    smoothing towards nearby codewords.
    """

    temperature: float = 0.03

    needs = ("soft_assignments",)

    def _compute_log_p(self, forward: Forward) -> Float[Array, "target level code"]:
        log_p = forward.tokenizer.compute_soft_assignments(forward.target_latents, self.temperature)
        return jax.lax.stop_gradient(log_p)

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        logits, p = forward.logits, jnp.exp(self._compute_log_p(forward))
        level_count = p.shape[1]
        hard_losses, log_z = compute_cross_entropy(logits, forward.catalogue.ids[forward.targets])
        soft_losses = log_z[:, :level_count] - reduce_row_sum(p * logits[:, :level_count])[..., 0]
        losses = jnp.concatenate([soft_losses, hard_losses[:, level_count:]], axis=1)
        return masked_mean(jnp.mean(losses, axis=-1), forward.real)

    def compute_diagnostics(self, forward: Forward) -> dict[str, Float[Array, ""]]:
        """Return each level's target entropy: near 0, the targets are hard."""
        return compute_level_entropies(self._compute_log_p(forward), forward.real)

    def check_settings(self) -> None:
        require(self.temperature > 0, "SoftCodeTargets.temperature is 0; set it above 0.")
