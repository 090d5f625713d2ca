"""Tests of whitening and principal components."""

import numpy as np
import pytest

from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.embeddings.whitening import Whitening, compute_principal_components

VECTORS = np.random.default_rng(0).normal(5, 1, (50, 3)) * [1, 10, 0.01]


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_whitening_centers_vectors_and_rescales_variances(strength):
    vectors = np.float32(np.random.default_rng(0).normal(size=(5000, 3)) * [4, 0.01, 1] + 100)
    whitened = Whitening.fit(vectors, VectorConfig(dim=2, whitening=strength))(vectors)
    variances = np.array([16.0, 1.0]) ** (1 - strength)
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(whitened.var(axis=0), variances / variances.sum(), rtol=0.06)


def test_compute_principal_components_preserves_inner_products():
    centered, components = VECTORS - VECTORS.mean(axis=0), compute_principal_components(VECTORS, 4)
    np.testing.assert_allclose(components @ components.T, centered @ centered.T, atol=1e-3)


def test_compute_principal_components_sorts_by_variance_and_pads():
    components = compute_principal_components(VECTORS, 4)
    assert components.shape == (50, 4)
    assert (np.diff(components.var(axis=0)) < 0).all()
