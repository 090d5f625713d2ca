"""Balanced assignment by Sinkhorn's iteration."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from soda_jax.kernels.reductions import argmax_last_axis

# An iteration changes a scaling by up to a factor of the batch size, so 7 fit float32's range.
_ITERATIONS_PER_ROUND = 7
_ROUND_COUNT = 7


@jax.jit
def assign_balanced_codes(
    distances: Float[Array, "batch code"],
    row_mask: Bool[Array, " batch"],
    epsilon: Float[Array, ""] | float,
) -> Int[Array, " batch"]:
    """Assign codes to the rows in `row_mask` such that all codes are used about equally often.

    Distances are rescaled to [-1, 1]. The rows and columns of `exp(-distance / epsilon)` are then
    normalized alternately 50 times, and the result is the argmax per row.

    >>> distances = jnp.array([[0.0, 9.0], [1.0, 2.0]])
    >>> assign_balanced_codes(distances, jnp.ones(2, bool), 0.003).tolist()
    [0, 1]
    """
    mask, code_count = row_mask[:, None], distances.shape[1]
    min_distance = jnp.min(jnp.where(mask, distances, jnp.inf))
    max_distance = jnp.max(jnp.where(mask, distances, -jnp.inf))
    distance_range = max_distance - min_distance + 1e-12
    log_plan = jnp.where(mask, (min_distance - distances) * 2 / distance_range / epsilon, 0)
    log_plan -= jax.nn.logsumexp(log_plan, axis=1, keepdims=True)
    log_plan -= jax.nn.logsumexp(log_plan, axis=0, where=mask)
    row_mass = code_count / jnp.sum(row_mask)

    def run_round(_: int, log_plan: Array) -> Array:
        """Iterate on scaling vectors, which need no exponentials, then add them to `log_plan`."""
        plan, code_scaling = jnp.where(mask, jnp.exp(log_plan), 0), jnp.ones(code_count)
        for _ in range(_ITERATIONS_PER_ROUND):
            row_sums = jnp.dot(plan, code_scaling, precision="highest")
            row_scaling = jnp.where(row_mask, row_mass / row_sums, 1)
            code_scaling = 1 / jnp.dot(row_scaling, plan, precision="highest")
        return log_plan + jnp.log(row_scaling)[:, None] + jnp.log(code_scaling)

    return argmax_last_axis(jax.lax.fori_loop(0, _ROUND_COUNT, run_round, log_plan))
