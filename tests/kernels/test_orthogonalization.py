"""Tests of the Newton-Schulz orthogonalization."""

import numpy as np
import pytest

from soda_jax.kernels.orthogonalization import orthogonalize


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_orthogonalize_approximates_polar_factor(precision, tolerance):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(3, 8, 20)), full_matrices=False)
    singular_values = np.geomspace(1, 0.01, 8) * np.array([[1e-6], [1.0], [1e4]])
    output = orthogonalize(np.float32(left * singular_values[:, None] @ right), precision)
    rotated = left.mT @ np.asarray(output) @ right.mT
    diagonal = np.diagonal(rotated, axis1=1, axis2=2)
    assert np.all((diagonal > 0.65) & (diagonal < 1.25))
    np.testing.assert_allclose(output, left * diagonal[:, None] @ right, atol=tolerance)


def test_orthogonalize_maps_zero_to_zero():
    assert not np.any(orthogonalize(np.zeros((1, 2, 3), np.float32), "float32"))
