"""ETEGRec (Liu et al., 2024, arXiv:2409.05546). Both terms take one example of each target."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from soda_jax.errors import require
from soda_jax.kernels.distributions import compute_in_batch_cross_entropy, compute_symmetric_kl
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.objectives.forward import Forward, Loss, masked_mean


class SequenceItemAlignment(Loss):
    """`KL(P(z) || P(r)) + KL(P(r) || P(z))`, as a mean over levels.

    `P` is the softmax of minus the squared distances to a level's codewords, `z` the target's
    latent and `r` the pooled history's.
    """

    weight: float = 0.01
    plus_distance: bool = struct.field(
        pytree_node=False, default=False, metadata={"digest_omits": False}
    )
    """Takes the softmax of plus the distance, as ETEGRec's code does, instead of minus."""

    needs = ("latents", "soft_assignments")

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        history, target = forward.compute_soft_assignments(1.0, self.plus_distance)
        divergence = 2 * compute_symmetric_kl(history, target)
        return masked_mean(jnp.mean(divergence, axis=-1), forward.distinct_mask)


class PreferenceSemanticAlignment(Loss):
    """`-log softmax_j(S_ij)[i] - log softmax_j(S_ji)[i]`, with `S_ij = cos(g_i, Dec(q_j)) / tau`.

    `g` projects the decoder's first output, and `Dec(q)` is the target's reconstruction.
    """

    weight: float = 0.03
    tau: float = 0.07

    needs = ("quantization", "preferences")

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        preferences = normalize_l2(forward.preferences) / self.tau
        items, mask = normalize_l2(forward.reconstructions), forward.distinct_mask

        def compute_losses(queries: Array, keys: Array) -> Float[Array, " target"]:
            scores = compute_inner_products(queries, keys, forward.tokenizer_precision)
            return compute_in_batch_cross_entropy(scores, mask)

        # A second product is faster than transposing the scores.
        losses = compute_losses(preferences, items) + compute_losses(items, preferences)
        return masked_mean(losses, mask)

    def check_settings(self) -> None:
        require(self.tau > 0, "PreferenceSemanticAlignment.tau is 0; set it above 0.")
