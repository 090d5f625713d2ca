"""The distributions of `jax.nn.initializers`, sampled on the host.

JAX compiles several programs for every shape that it initializes, which takes longer than sampling
a model of any usual size with NumPy.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray

from soda_jax.kernels.host_random import create_host_rng

type Distribution = Literal["normal", "truncated_normal", "uniform"]

_TRUNCATED_STANDARD_DEVIATION = 0.87962566103423978  # Of a standard normal within (-2, 2).


def _sample_unit_variance(
    rng: np.random.Generator, distribution: Distribution, size: int
) -> Float[np.ndarray, " size"]:
    if distribution == "uniform":
        return (2 * rng.random(size, np.float32) - 1) * math.sqrt(3)
    values = rng.standard_normal(size, np.float32)
    if distribution == "normal":
        return values
    rejected = np.flatnonzero(np.abs(values) >= 2)
    while len(rejected):
        values[rejected] = rng.standard_normal(len(rejected), np.float32)
        rejected = rejected[np.abs(values[rejected]) >= 2]
    return values / _TRUNCATED_STANDARD_DEVIATION


def _initialize_array(
    distribution: Distribution,
    compute_variance: Callable[[Sequence[int]], float],
    key: PRNGKeyArray,
    shape: Sequence[int],
    dtype: Any = np.float32,
) -> Array:
    def sample_array(key_data: Array) -> np.ndarray:
        values = _sample_unit_variance(create_host_rng(key_data), distribution, math.prod(shape))
        values *= math.sqrt(compute_variance(shape))
        return values.reshape(shape).astype(dtype, copy=False)

    key_data = jax.random.key_data(key)
    if isinstance(key_data, jax.core.Tracer):  # `Weights.create_abstract` must sample nothing.
        result_type = jax.ShapeDtypeStruct(tuple(shape), dtype)
        return jax.pure_callback(sample_array, result_type, key_data, vmap_method="sequential")
    return jax.device_put(sample_array(key_data))


def create_normal_initializer(standard_deviation: float) -> Initializer:
    return functools.partial(_initialize_array, "normal", lambda _: standard_deviation**2)


def create_scaled_initializer(
    scale: float, mode: Literal["fan_in", "fan_avg"], distribution: Distribution
) -> Initializer:
    """Return `variance_scaling` for a matrix: its variance is `scale` over its fan."""

    def compute_variance(shape: Sequence[int]) -> float:
        fan_in, fan_out = shape
        return scale / (fan_in if mode == "fan_in" else (fan_in + fan_out) / 2)

    return functools.partial(_initialize_array, distribution, compute_variance)


def create_constant_array(shape: int | Sequence[int], value: float = 0.0) -> Array:
    """Return `jnp.full(shape, value)` in float32."""
    return jax.device_put(np.full(shape, value, np.float32))
