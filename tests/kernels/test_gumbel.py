"""Tests of Gumbel noise and of sampling without replacement."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

from soda_jax.kernels.gumbel import compute_gumbel_noise, create_sampling, sample_top_k_indices

SEED, DRAW_COUNT = np.uint32(2**32 - 3), 20_000
REQUESTS, KEYS = np.arange(200, dtype=np.int32), np.arange(-1, 99, dtype=np.int32)[None]
parametrize_backends = pytest.mark.parametrize(
    "sample_indices",
    [sample_top_k_indices, jax.jit(sample_top_k_indices, static_argnums=4)],
    ids=["numpy", "jax"],
)


def test_compute_gumbel_noise_is_equal_in_numpy_and_jax():
    host_noise = compute_gumbel_noise(SEED, REQUESTS, KEYS)
    assert isinstance(host_noise, np.ndarray)
    device_noise = jax.jit(compute_gumbel_noise)(SEED, REQUESTS, KEYS)
    np.testing.assert_allclose(device_noise, host_noise, atol=1e-5, strict=True)


def test_compute_gumbel_noise_follows_standard_gumbel_distribution():
    assert (
        stats.kstest(compute_gumbel_noise(SEED, REQUESTS, KEYS).ravel(), "gumbel_r").pvalue > 1e-3
    )


def test_compute_gumbel_noise_is_uncorrelated_between_seeds():
    noise = [compute_gumbel_noise(np.uint32(seed), REQUESTS, KEYS).ravel() for seed in (0, 1)]
    assert abs(np.corrcoef(noise)[0, 1]) < 0.03


@parametrize_backends
@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_sample_top_k_indices_draws_from_softmax_without_replacement(sample_indices, temperature):
    scores, items = np.float32([0.5, -0.5, 1, 0]), np.int32([7, 3, 11, 4])
    rows = (np.tile(row, (DRAW_COUNT, 1)) for row in (scores, items))
    draws = sample_indices(*rows, np.arange(DRAW_COUNT), create_sampling(temperature, 0), 2)
    counts = np.bincount(np.asarray(draws) @ [4, 1], minlength=16).reshape(4, 4)

    p, expected = special.softmax(scores / temperature), np.zeros((4, 4))
    for first, second in itertools.permutations(range(4), 2):
        expected[first, second] = DRAW_COUNT * p[first] * p[second] / (1 - p[first])
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@parametrize_backends
def test_sample_top_k_indices_from_superset_of_earlier_draw_equals_single_draw(sample_indices):
    scores = np.random.default_rng(0).normal(size=(len(REQUESTS), 30)).astype(np.float32)
    items = np.tile(np.arange(30), (len(REQUESTS), 1))

    def draw_items(candidates, sample):
        candidate_scores = np.take_along_axis(scores, candidates, axis=1)
        indices = sample(candidate_scores, candidates, REQUESTS, create_sampling(1.5, 3), 5)
        return np.take_along_axis(candidates, np.asarray(indices), axis=1)

    superset = np.hstack([items[:, 20:], draw_items(items[:, :20], sample_indices)])
    np.testing.assert_array_equal(
        draw_items(superset, sample_top_k_indices), draw_items(items, sample_top_k_indices)
    )


@parametrize_backends
def test_sample_top_k_indices_ranks_by_score_at_zero_temperature(sample_indices):
    scores, items = np.float32([[1, 3, 0, 3, 2]]), np.arange(5)[None]
    indices = sample_indices(scores, items, REQUESTS[:1], create_sampling(0, 0), 3)
    assert indices.tolist() == [[1, 3, 4]]
