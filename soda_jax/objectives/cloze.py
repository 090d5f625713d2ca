"""BERT4Rec's objective (Sun et al., 2019, arXiv:1904.06690)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from soda_jax.data.batches import Batch
from soda_jax.errors import SodaError, require
from soda_jax.kernels.distributions import compute_cross_entropy
from soda_jax.models.bert4rec import Bert4Rec
from soda_jax.objectives.forward import Forward, Loss, masked_mean


def sample_masked_targets(batch: Batch, mask_rate: float, key: PRNGKeyArray) -> Batch:
    """Keep a uniform sample of `ceil(mask_rate * target_count)` of each row's targets."""
    target_counts = np.arange(batch.target_mask.shape[1] + 1)
    # Without the rounding, 0.28 of 25 targets would be 8.
    masked_counts = np.ceil(np.round(mask_rate * target_counts, 9)).astype(np.int32)
    priorities = jnp.where(batch.target_mask, jax.random.uniform(key, batch.target_mask.shape), 1)
    indices = jnp.argsort(priorities, axis=1)[:, : masked_counts[-1]]
    row_counts = jnp.asarray(masked_counts)[jnp.sum(batch.target_mask, axis=1)]
    targets, target_slots, users = (
        jnp.take_along_axis(array, indices, axis=1)
        for array in (batch.targets, batch.target_slots, batch.users)
    )
    target_mask = jnp.arange(indices.shape[1]) < row_counts[:, None]
    return Batch(batch.items, batch.segments, targets, target_slots, users, target_mask)


class Cloze(Loss):
    """Cross-entropy of a random share of the targets, each given its window's unmasked events.

    A window's last target is masked at the same rate, which trains the appended mask of search.
    """

    mask_rate: float = struct.field(pytree_node=False, default=0.4)
    """The share of a row's targets to mask. The softmax is computed only for those."""

    needs = ()

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        backbone = forward.model.backbone
        if not isinstance(backbone, Bert4Rec):
            raise SodaError(
                f"Cloze needs a bidirectional backbone, not {type(backbone.config).__name__}; set "
                "Recipe.generator = @Bert4RecConfig(), or train with NextItem."
            )
        masked = sample_masked_targets(forward.batch, self.mask_rate, forward.key)
        states = backbone.encode_masked_targets(forward.batch, masked, forward.dropout)
        logits = jax.lax.collapse(backbone.compute_item_logits(states), 0, 2)
        losses, _ = compute_cross_entropy(logits, jnp.ravel(masked.targets))
        return masked_mean(losses, jnp.ravel(masked.target_mask))

    def check_settings(self) -> None:
        require(
            0 < self.mask_rate < 1,
            f"Cloze.mask_rate is {self.mask_rate}; set it above 0 and below 1.",
        )
