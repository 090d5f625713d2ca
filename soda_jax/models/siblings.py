"""Finds the items whose IDs differ only in their last code, from a table of linear size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int


@struct.dataclass
class SiblingIndex:
    order: Int[Array, " item"]
    """The items, sorted by ID."""
    max_count: int = struct.field(pytree_node=False)
    """At least the size of the largest group of siblings."""
    code_count: int = struct.field(pytree_node=False)
    """Above every last code."""

    @classmethod
    def from_ids(cls, ids: Int[np.ndarray, "item level"]) -> SiblingIndex:
        ids = ids.astype(np.min_scalar_type(ids.max()))  # Narrow types get NumPy's radix sort.
        order: Any = np.lexsort(ids.T[::-1]).astype(np.int32)
        prefixes = ids[order, :-1]
        starts = np.flatnonzero((prefixes[1:] != prefixes[:-1]).any(axis=1)) + 1
        max_count = np.diff(starts, prepend=0, append=len(ids)).max()
        # Rounding up lets new IDs keep the compiled shapes.
        return cls(
            order, *(-(-int(count) // 8) * 8 for count in (max_count, ids[:, -1].max() + 1.0))
        )

    def find_items(
        self, ids: Int[Array, "item level"], prefixes: Int[Array, "*batch prefix_level"]
    ) -> Int[Array, "*batch sibling"]:
        """Return the items whose IDs start with each prefix, padded with -1."""
        item_count, order = len(self.order), jnp.asarray(self.order)
        # Each level outweighs all later ones, so the sum has the sign of the first difference.
        level_weights = 2 ** np.arange(prefixes.shape[-1])[::-1]

        def compare_prefixes(ranks: Int[Array, "*batch rank"]) -> Int[Array, "*batch rank"]:
            codes = ids[jnp.take(order, ranks, mode="clip")][..., :-1]
            signs = jnp.sum(jnp.sign(codes - prefixes[..., None, :]) * level_weights, axis=-1)
            return jnp.where(ranks < item_count, signs, 1)

        def bisect(iteration: Array, first_ranks: Array) -> Array:
            stride = 1 << (item_count.bit_length() - 1 - iteration)
            return first_ranks + stride * (compare_prefixes(first_ranks + stride - 1) < 0)

        first_ranks = jnp.zeros((*prefixes.shape[:-1], 1), jnp.int32)
        first_ranks = jax.lax.fori_loop(0, item_count.bit_length(), bisect, first_ranks)
        ranks = first_ranks + jnp.arange(self.max_count)
        return jnp.where(compare_prefixes(ranks) == 0, jnp.take(order, ranks, mode="clip"), -1)
