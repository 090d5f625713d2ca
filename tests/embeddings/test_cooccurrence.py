"""Tests of item vectors from co-occurrence counts."""

import builders
import numpy as np
import pytest

from soda_jax.embeddings.cooccurrence import compute_cooccurrence_vectors


@pytest.fixture(scope="module")
def vectors():
    """Return vectors for three communities of ten items, and for one item without events."""
    rng = np.random.default_rng(0)
    histories = [10 * (user % 3) + rng.integers(10, size=6) for user in range(300)]
    return compute_cooccurrence_vectors(builders.create_sequences(histories), 31, 3, rng)


def test_compute_cooccurrence_vectors_separates_communities(vectors):
    community_mask = np.arange(30)[:, None] // 10 == np.arange(30) // 10
    np.testing.assert_allclose(vectors[:30] @ vectors[:30].T, community_mask, atol=0.15)


def test_compute_cooccurrence_vectors_is_zero_for_item_without_events(vectors):
    assert not vectors[30].any()
