"""Matrix products with low-precision operands and float32 outputs, in both autodiff passes."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from soda_jax.runtime.precision import get_operand_dtype


def matmul(
    left: Float[Array, "*batch m k"], right: Float[Array, "*batch k n"], precision: str
) -> Float[Array, "*batch m n"]:
    """Compute `left @ right` in float32 from operands rounded to `precision`.

    The custom VJP rounds the cotangents too. Default autodiff would use float32 cotangents in the
    backward pass, which accounts for two thirds of the work.
    """
    return _multiply_matrices(left, right, get_operand_dtype(precision), False)


def compute_inner_products(
    left: Float[Array, "*batch m k"], right: Float[Array, "*batch n k"], precision: str
) -> Float[Array, "*batch m n"]:
    """Compute `matmul(left, right.mT, precision)` without materializing the transpose."""
    return _multiply_matrices(left, right, get_operand_dtype(precision), True)


def materialize(x: Array) -> Array:
    """On a CPU, store `x` in row-major order, which hides its producer from its consumers.

    XLA would repeat the producer in each of them, at worst with strided reads, and its bfloat16
    kernels reject transposed inputs.
    """
    if jax.default_backend() != "cpu":
        return x
    return jax.lax.optimization_barrier(x.reshape(1, *x.shape)).reshape(x.shape)


def _compute_product(left: Array, right: Array, transpose_right: bool = False) -> Array:
    batch_axes, last_axis = tuple(range(left.ndim - 2)), left.ndim - 1
    contracting_axes = (last_axis,), (last_axis if transpose_right else last_axis - 1,)
    dimensions = contracting_axes, (batch_axes, batch_axes)
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jax.lax.dot_general(left, right, dimensions, precision, jnp.float32)


def _contract_rows(left: Array, right: Array) -> Array:
    """Compute `left.mT @ right`, transposing the smaller operand."""
    if left.shape[-1] > right.shape[-1]:
        return materialize(materialize(_contract_rows(right, left)).mT)
    return _compute_product(materialize(left.mT), right)


def _compute_forward_pass(
    left: Array, right: Array, dtype: jnp.dtype, transpose_right: bool
) -> tuple[Array, tuple[Array, Array]]:
    # Weights stored in bfloat16 need no copy, which would take as long as the product.
    prepare_right = jnp.asarray if right.dtype == jnp.bfloat16 else materialize
    operands = materialize(left.astype(dtype)), prepare_right(right.astype(dtype))
    return _compute_product(*operands, transpose_right), operands


def _compute_backward_pass(
    dtype: jnp.dtype, transpose_right: bool, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    left, right = operands
    cotangent = materialize(cotangent.astype(dtype))
    right_gradient = (
        _contract_rows(cotangent, left) if transpose_right else _contract_rows(left, cotangent)
    )
    return _compute_product(cotangent, right, not transpose_right), right_gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _multiply_matrices(left: Array, right: Array, dtype: jnp.dtype, transpose_right: bool) -> Array:
    return _compute_forward_pass(left, right, dtype, transpose_right)[0]


_multiply_matrices.defvjp(_compute_forward_pass, _compute_backward_pass)
