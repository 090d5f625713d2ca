"""Muon's approximate orthogonalization, which uses only matrix products."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from soda_jax.kernels.matmul import compute_inner_products, matmul

# From Jordan et al., 2024. They sacrifice convergence to 1 for a steep slope at zero, which
# amplifies small singular values quickly.
_LINEAR_COEFFICIENT, _CUBIC_COEFFICIENT, _QUINTIC_COEFFICIENT = 3.4445, -4.7750, 2.0315
_ITERATION_COUNT = 5


def orthogonalize(
    x: Float[Array, "*batch row column"], precision: str
) -> Float[Array, "*batch row column"]:
    """Map `U S V^T` to approximately `U V^T` by Newton-Schulz iteration. Expects wide matrices."""
    # Not `normalize_l2`: its epsilon distorts norms below 1e-6, which gradients can have.
    x /= jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-20
    for _ in range(_ITERATION_COUNT):
        gram = compute_inner_products(x, x, precision)
        factor = _CUBIC_COEFFICIENT * gram + _QUINTIC_COEFFICIENT * matmul(gram, gram, precision)
        x = matmul(factor + _LINEAR_COEFFICIENT * jnp.eye(x.shape[-2]), x, precision)
    return x
