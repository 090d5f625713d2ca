"""Reductions over the slots of a history that hold each of several items."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from soda_jax.kernels.reductions import reduce_row_max, reduce_row_sum

# On a CPU, XLA fuses the comparison into a reduction only up to this length.
_SLOTS_PER_CHUNK = 256


def reduce_matches(
    items: Int[Array, "user candidate"],
    history: Int[Array, "user slot"],
    addends: Sequence[Float[Array, "#user slot"]],
    maximands: Sequence[Float[Array, "#user slot"]] = (),
) -> list[Float[Array, "user candidate"]]:
    """Return the sum of each addend, then the maximum of each maximand, over an item's slots.

    The slot count is at most 256, or a multiple of it. Without a match, a maximum is -inf.

    >>> values = jnp.array([[1.0, 2.0, 4.0]])
    >>> results = reduce_matches(jnp.array([[7, 9]]), jnp.array([[7, 8, 7]]), [values], [values])
    >>> [result.tolist() for result in results]
    [[[5.0, 0.0]], [[4.0, -inf]]]
    """

    def split_slots(x: Array) -> Array:
        shape = len(history), -1, 1, min(history.shape[1], _SLOTS_PER_CHUNK)
        return jnp.broadcast_to(x, history.shape).reshape(shape).swapaxes(0, 1)

    def reduce_chunk(chunk: tuple[Array, list[Array], list[Array]]) -> tuple[list[Array], ...]:
        match_mask = items[..., None] == chunk[0]
        return (
            [reduce_row_sum(jnp.where(match_mask, x, 0))[..., 0] for x in chunk[1]],
            [reduce_row_max(jnp.where(match_mask, x, -jnp.inf))[..., 0] for x in chunk[2]],
        )

    chunks = jax.tree.map(split_slots, (history, list(addends), list(maximands)))
    sums, maxima = jax.lax.map(reduce_chunk, chunks)
    return [x.sum(axis=0) for x in sums] + [x.max(axis=0) for x in maxima]
