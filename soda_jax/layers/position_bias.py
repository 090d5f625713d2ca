"""T5's bucketed relative position bias."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from soda_jax.layers.initializers import create_scaled_initializer

POSITION_BUCKET_COUNT = 32
_MAX_DISTANCE = 128


def compute_position_buckets(
    offsets: Int[np.ndarray, "*shape"], bidirectional: bool
) -> Int[np.ndarray, "*shape"]:
    """Map small `offsets` to individual buckets and large ones to log-spaced buckets."""
    bucket_count = POSITION_BUCKET_COUNT // 2 if bidirectional else POSITION_BUCKET_COUNT
    distances = np.abs(offsets) if bidirectional else np.maximum(offsets, 0)
    exact_count = bucket_count // 2
    log_ratios = np.log(distances / exact_count + 2.0**-23) / math.log(_MAX_DISTANCE / exact_count)
    log_buckets = exact_count + (exact_count * log_ratios).astype(np.int32)
    buckets = np.where(
        distances < exact_count, distances, np.minimum(log_buckets, bucket_count - 1)
    )
    return buckets + bidirectional * (offsets < 0) * bucket_count


class PositionBias(nnx.Module):
    """A learned attention bias per head and per bucket of query position minus key position."""

    def __init__(self, head_count: int, bidirectional: bool, rngs: nnx.Rngs):
        initializer = create_scaled_initializer(1.0, "fan_avg", "uniform")
        shape = head_count, POSITION_BUCKET_COUNT
        self.rel_embedding = nnx.Param(initializer(rngs.params(), shape))
        self.bidirectional = bidirectional

    def __call__(
        self, offsets: Int[Array, "*batch query key"]
    ) -> Float[Array, "*batch head query key"]:
        all_offsets = np.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
        bucket_table = jnp.asarray(compute_position_buckets(all_offsets, self.bidirectional))
        buckets = bucket_table[jnp.clip(offsets, -_MAX_DISTANCE, _MAX_DISTANCE) + _MAX_DISTANCE]
        return jnp.moveaxis(self.rel_embedding[...].T[buckets], -1, -3)
