"""What a causal backbone reads of a history's times: the gaps, and each event's age."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.initializers import create_constant_array
from soda_jax.models.time_embedding import TimeEmbedding, hide_durations

# The tables start at 0, where Muon's relative steps are at their minimum.
_EMBEDDING_GAIN = 10.0
_INITIAL_SLOPE, _MAX_GAP_SECONDS = 0.1, 2.0**30


class RelativeTime(nnx.Module):
    """A slot is read at the time of the next event, which for the latest is the request."""

    def __init__(self, width: int, head_count: int):
        self.previous_gap = TimeEmbedding(width)
        self.next_gap = TimeEmbedding(width)
        self.slopes = nnx.Param(create_constant_array(head_count, _INITIAL_SLOPE))

    def __call__(
        self, batch: Batch, dropout: Dropout
    ) -> tuple[Float[Array, "row slot width"], Float[Array, "row head slot slot"]]:
        """Return embeddings, and the attention bias `-slope * log(1 + age in seconds)`."""
        assert batch.columns is not None
        gaps = jnp.asarray(batch.columns["gap"])
        slots = jnp.where(batch.target_mask, batch.target_slots, gaps.shape[1])
        next_gaps = jax.vmap(lambda row, at, elapsed: row.at[at].set(elapsed, mode="drop"))(
            jnp.roll(gaps, -1, axis=1), slots, jnp.asarray(batch.elapsed)
        )
        gaps, next_gaps = hide_durations(gaps, dropout), hide_durations(next_gaps, dropout)
        embeddings = self.previous_gap(gaps) + self.next_gap(next_gaps)
        # Differences of integers are exact even after an overflow, unlike those of floats.
        times = jnp.cumsum(jnp.nan_to_num(gaps).clip(0, _MAX_GAP_SECONDS).astype(jnp.uint32), 1)
        ages = (times[:, :, None] - times[:, None]).astype(jnp.float32)
        ages += jnp.nan_to_num(next_gaps).clip(0)[..., None]
        bias = -self.slopes[...][:, None, None] * jnp.log1p(ages)[:, None]
        return _EMBEDDING_GAIN * embeddings, bias
