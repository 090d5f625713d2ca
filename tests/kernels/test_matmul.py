"""Tests of the mixed-precision matrix products."""

import jax
import numpy as np
import pytest

from soda_jax.kernels.matmul import compute_inner_products, matmul


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.08)])
@pytest.mark.parametrize("column_count", [3, 9])
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_values_and_gradients_match_numpy(precision, tolerance, column_count, transposed):
    rng = np.random.default_rng(0)
    left, right, cotangent = (
        rng.normal(size=(2, *shape)).astype(np.float32)
        for shape in ((7, 5), (5, column_count), (7, column_count))
    )

    def compute_product(left, right):
        return (
            compute_inner_products(left, right.mT, precision)
            if transposed
            else matmul(left, right, precision)
        )

    output, compute_vjp = jax.vjp(compute_product, left, right)
    expected_arrays = left @ right, cotangent @ right.mT, left.mT @ cotangent
    for actual, expected in zip((output, *compute_vjp(cotangent)), expected_arrays, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=tolerance)
