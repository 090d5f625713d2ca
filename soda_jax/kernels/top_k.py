"""Top-k selection for long rows, where XLA's CPU implementation is a scalar loop."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_GROUP_SIZE = 16


def find_top_k_indices(x: Float[Array, "row n"], k: int) -> Int[Array, "row k"]:
    """Return the indices of the `k` largest entries per row, in descending order of value.

    The result is exact, since those entries lie in the `k` groups with the largest maxima.

    >>> find_top_k_indices(jnp.sin(jnp.arange(200.0))[None], 2).tolist()
    [[33, 77]]
    """
    row_count, length = x.shape
    if jax.default_backend() != "cpu" or length < 4 * _GROUP_SIZE * k:
        return jax.lax.top_k(x, k)[1]
    group_count = -(-length // _GROUP_SIZE)
    padded = jnp.pad(x, ((0, 0), (0, group_count * _GROUP_SIZE - length)), constant_values=-jnp.inf)
    maxima = jnp.max(padded.reshape(row_count, _GROUP_SIZE, group_count), axis=1)
    members = jax.lax.top_k(maxima, k)[1][..., None] + group_count * jnp.arange(_GROUP_SIZE)
    candidates = members.reshape(row_count, -1)
    selected = jax.lax.top_k(jnp.take_along_axis(padded, candidates, axis=1, mode="clip"), k)[1]
    return jnp.take_along_axis(candidates, selected, axis=1).clip(max=length - 1)
