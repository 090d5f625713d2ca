"""Tests of the kernels that reduce the last axis."""

import jax
import numpy as np
import oracles
import pytest
from scipy import special

from soda_jax.kernels.distributions import compute_cross_entropy
from soda_jax.kernels.reductions import log_softmax, normalize_l2, softmax
from soda_jax.kernels.top_k import find_top_k_indices

LABELS = np.array([0, 4, 2])
CASES = {
    "softmax": (softmax, lambda x: special.softmax(x, axis=1)),
    "log_softmax": (log_softmax, lambda x: special.log_softmax(x, axis=1)),
    "cross_entropy": (
        lambda x: compute_cross_entropy(x, LABELS)[0],
        lambda x: -special.log_softmax(x, axis=1)[np.arange(3), LABELS],
    ),
    "log_z": (
        lambda x: compute_cross_entropy(x, LABELS)[1],
        lambda x: special.logsumexp(x, axis=1),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("width", [5, 1032])
def test_softmax_kernels_match_float64_values_and_gradients(name, width):
    kernel, reference = CASES[name]
    rng = np.random.default_rng(0)
    x, direction = np.float32(rng.normal(200, 3, (3, width))), rng.normal(size=(3, width))
    weights = rng.normal(size=reference(x).shape)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: (kernel(x) * weights).sum()))(x)

    def compute_expected(x):
        return np.sum(reference(np.float64(x)) * weights)

    np.testing.assert_allclose(value, compute_expected(x), rtol=1e-4)
    derivative = oracles.compute_directional_derivative(
        compute_expected, np.float64(x), direction, 1e-5
    )
    np.testing.assert_allclose(np.sum(gradient * direction), derivative, rtol=1e-3)


@pytest.mark.parametrize(("length", "k"), [(10, 10), (192, 3), (1001, 7), (5000, 32)])
def test_find_top_k_indices_matches_full_sort(length, k):
    x = np.random.default_rng(0).normal(size=(20, length)).astype(np.float32)
    x[0, -k:] += 10
    indices = jax.jit(find_top_k_indices, static_argnums=1)(x, k)
    np.testing.assert_array_equal(indices, np.argsort(-x, axis=1)[:, :k])


@pytest.mark.parametrize("convert_array", [np.asarray, jax.numpy.asarray], ids=["host", "device"])
def test_normalize_l2_scales_nonzero_rows_to_unit_norm(convert_array):
    x = convert_array(np.float32([[3, -4], [3e-3, 4e-3], [0, 0]]))
    np.testing.assert_allclose(normalize_l2(x), [[0.6, -0.8], [0.6, 0.8], [0, 0]], rtol=1e-6)
