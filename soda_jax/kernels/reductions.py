"""Reductions and softmaxes over the last axis, in a form that vectorizes on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def _fold_last_axis(x: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Partially reduce the last axis on a CPU by combining its halves elementwise.

    XLA compiles a reduction of more than 32 elements to a scalar loop that it cannot fuse.
    """
    while jax.default_backend() == "cpu" and x.shape[-1] > 32 and x.shape[-1] % 2 == 0:
        x = combine(*jnp.split(x, 2, axis=-1))
    return x


def reduce_row_max(x: Float[Array, "*batch n"]) -> Float[Array, "*batch 1"]:
    """Return the maximum over the last axis, with gradients stopped."""
    return jnp.max(_fold_last_axis(jax.lax.stop_gradient(x), jnp.maximum), axis=-1, keepdims=True)


@jax.custom_jvp
def reduce_row_sum(x: Float[Array, "*batch n"]) -> Float[Array, "*batch 1"]:
    return jnp.sum(_fold_last_axis(x, jnp.add), axis=-1, keepdims=True)


reduce_row_sum.defjvps(lambda tangent, *_: jnp.sum(tangent, axis=-1, keepdims=True))


def normalize_l2[Vectors: (Array, np.ndarray)](x: Vectors) -> Vectors:
    """Scale the last axis of a host or device array to unit L2 norm. Zero rows stay zero.

    Accurate for norms above 1e-12 on the host and well above 1e-6 on a device.
    """
    if isinstance(x, np.ndarray):
        return x / np.maximum(np.sqrt(np.vecdot(x, x))[..., None], 1e-12)
    return x * jax.lax.rsqrt(reduce_row_sum(x * x) + 1e-12)


@jax.custom_vjp
def softmax(x: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    weights = jnp.exp(x - reduce_row_max(x))
    return weights / reduce_row_sum(weights)


softmax.defvjp(lambda x: (softmax(x),) * 2, lambda y, g: (y * (g - reduce_row_sum(y * g)),))


@jax.custom_vjp
def log_softmax(x: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    shifted = x - reduce_row_max(x)
    return shifted - jnp.log(reduce_row_sum(jnp.exp(shifted)))


log_softmax.defvjp(
    lambda x: (log_softmax(x),) * 2, lambda y, g: (g - jnp.exp(y) * reduce_row_sum(g),)
)


def argmax_last_axis(scores: Float[Array, "*batch code"]) -> Int[Array, " *batch"]:
    """Compute argmax as two max reductions, which vectorize on a CPU, unlike `jnp.argmax`."""
    size = scores.shape[-1]
    distances_to_end = jnp.arange(size, 0, -1, dtype=jnp.float32)
    is_maximum = scores >= reduce_row_max(scores)
    max_distance = reduce_row_max(jnp.where(is_maximum, distances_to_end, 1))
    return size - max_distance[..., 0].astype(jnp.int32)
