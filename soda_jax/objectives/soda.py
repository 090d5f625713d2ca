"""SODA (arXiv:2603.00700)."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from soda_jax.errors import require
from soda_jax.kernels.distributions import compute_leave_one_out_mean, compute_symmetric_kl
from soda_jax.objectives.forward import Forward, Loss, compute_level_entropies, masked_mean


class Soda(Loss):
    """`softplus(beta * (D(history, target) - D(others, target)))`, as a mean over targets.

    `D` is the symmetric KL divergence between soft codebook assignments at temperature `tau`,
    averaged over levels. `history` is that of the pooled history, `target` that of the next item,
    and `others` the mean of `history` over the batch's other users. With one user, the loss is 0.
    """

    weight: float = 0.01
    tau: float = 0.1
    beta: float = 10.0
    negative: float = 1.0
    """The weight of `D(others, target)`; 0 is the paper's ablation without the negative."""
    plus_distance: bool = struct.field(
        pytree_node=False, default=False, metadata={"digest_omits": False}
    )
    """Takes the softmax of plus the distance, as ETEGRec's code does, instead of minus."""

    needs = ("latents", "soft_assignments")

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        history, target = forward.compute_soft_assignments(self.tau, self.plus_distance)
        others, others_mask = compute_leave_one_out_mean(
            history.reshape(len(history), -1), forward.batch.users, forward.real
        )
        negative = self.negative * compute_symmetric_kl(others.reshape(history.shape), target)
        margin = jnp.mean(compute_symmetric_kl(history, target) - negative, axis=-1)
        return masked_mean(jax.nn.softplus(self.beta * margin), others_mask)

    def compute_diagnostics(self, forward: Forward) -> dict[str, Float[Array, ""]]:
        """Return each level's entropy: near 0, tau is too low; near log2(codes), too high."""
        history, target = forward.compute_soft_assignments(self.tau, self.plus_distance)
        entropies = compute_level_entropies(history, forward.real, "history_")
        return entropies | compute_level_entropies(target, forward.real, "target_")

    def check_settings(self) -> None:
        require(
            self.tau > 0 and self.beta > 0,
            f"Soda has tau={self.tau} and beta={self.beta}; set both above 0.",
        )
