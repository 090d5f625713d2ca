"""An embedding of durations, from a millisecond to decades."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.initializers import create_constant_array

_BUCKET_COUNT, _MIN_SECONDS = 28, 1e-3
# Requests need not have times, so training hides them in this fraction of the rows.
_HIDDEN_FRACTION = 0.1


def hide_durations(seconds: Float[Array, "row slot"], dropout: Dropout) -> Float[Array, "row slot"]:
    """Set some rows to NaN in training. Calls with the same `dropout` hide the same rows."""
    dropout = dataclasses.replace(dropout.fold_in("times"), rate=_HIDDEN_FRACTION)
    return jnp.where(dropout(jnp.ones((len(seconds), 1))) > 0, seconds, jnp.nan)


class TimeEmbedding(nnx.Module):
    """One vector for each power of e, and zeros for an unknown duration."""

    def __init__(self, width: int):
        self.table = nnx.Param(create_constant_array((_BUCKET_COUNT, width)))

    def __call__(self, seconds: Float[Array, "row slot"]) -> Float[Array, "row slot width"]:
        known_mask = ~jnp.isnan(seconds)
        buckets = jnp.log1p(jnp.where(known_mask, seconds, 0) / _MIN_SECONDS).astype(jnp.int32)
        return self.table[...][buckets.clip(0, _BUCKET_COUNT - 1)] * known_mask[..., None]
