"""A bias that lets the decoder favour, or avoid, the codes of the items in a history."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from soda_jax.data.batches import Batch
from soda_jax.kernels.matmul import matmul
from soda_jax.layers.initializers import create_constant_array

# Suppressing an item takes a bias of about -10, which is many optimizer steps from 0.
_GAIN = 3.0


class PointerContext(NamedTuple):
    """Each history item biases its next code, while the generated prefix matches its ID."""

    ids: Int[Array, "row slot level"]
    history_mask: Bool[Array, "row target slot"]
    strengths: Float[Array, "row target slot level"]

    def match_prefixes(
        self,
        match_mask: Bool[Array, "row #query slot"] | None,
        level: int,
        previous_codes: Int[Array, "row query"],
    ) -> Bool[Array, "row #query slot"]:
        """Update the previous level's `match_mask`, which is None at level 0."""
        if match_mask is None:
            return self.history_mask
        return match_mask & (self.ids[:, None, :, level - 1] == previous_codes[..., None])

    def compute_bias(
        self,
        match_mask: Bool[Array, "row query slot"],
        level: int,
        codebook_size: int,
        precision: str,
    ) -> Float[Array, "row query code"]:
        one_hot_codes = jax.nn.one_hot(self.ids[..., level], codebook_size)
        return matmul(match_mask * self.strengths[..., level], one_hot_codes, precision)


class Pointer(nnx.Module):
    """A learned strength for each level and each age of an item."""

    def __init__(self, id_length: int, max_history: int):
        self.by_level = nnx.Param(create_constant_array(id_length))
        self.by_age = nnx.Param(create_constant_array((max_history, id_length)))

    def __call__(self, ids: Int[Array, "item level"], batch: Batch) -> PointerContext:
        strengths = _GAIN * (self.by_level[...] + self.by_age[...])
        strengths = jnp.take(strengths, batch.compute_ages().clip(0), 0, mode="clip")
        return PointerContext(ids[batch.items], batch.compute_history_mask(), strengths)
