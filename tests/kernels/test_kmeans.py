"""Tests of k-means and the codebook kernels."""

import jax
import numpy as np
import pytest
from scipy.cluster.vq import vq

from soda_jax.kernels import kmeans
from soda_jax.kernels.kmeans import (
    cluster_codewords,
    fit_mean_codebooks,
    fit_residual_kmeans,
    restart_dead_codes,
)
from soda_jax.kernels.quantization import quantize_residuals

PLANTED_CLUSTERS = np.arange(256) % 10
POINTS = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)


def fit_and_quantize(points, level_count, codebook_size, **options):
    key = jax.random.key(0)
    codebooks = fit_residual_kmeans(points, level_count, codebook_size, key, **options)
    return quantize_residuals(points, codebooks)


def test_fit_residual_kmeans_recovers_nested_clusters():
    rng = np.random.default_rng(0)
    coarse, fine = rng.normal(0, 100, (4, 5)), rng.normal(0, 1, (4, 5))
    points = np.repeat((coarse[:, None] + fine).reshape(-1, 5), 10, axis=0).astype(np.float32)
    quantized = fit_and_quantize(points, 2, 4)
    np.testing.assert_allclose(quantized.codewords.sum(axis=1), points, atol=1e-3)


@pytest.mark.parametrize("codebook_size", [8, 32])
def test_fit_residual_kmeans_converges_to_means_of_nearest_points(codebook_size, monkeypatch):
    monkeypatch.setattr(kmeans, "SCORES_PER_BLOCK", 1000)
    (codebook,) = fit_residual_kmeans(POINTS, 1, codebook_size, jax.random.key(0), 1000)
    codes, _ = vq(POINTS, codebook)
    means = [POINTS[codes == code].mean(axis=0) for code in range(codebook_size)]
    np.testing.assert_allclose(codebook, means, atol=1e-5)


def test_fit_residual_kmeans_accepts_more_codes_than_points():
    points = np.eye(3, dtype=np.float32)
    np.testing.assert_allclose(fit_and_quantize(points, 2, 8).codewords.sum(axis=1), points)


@pytest.mark.parametrize("offset", [0, 5])
def test_fit_residual_kmeans_spreads_nearly_orthogonal_points_over_codes(offset):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(300, 128)) * rng.uniform(0.7, 1.3, (300, 1)) + offset
    codes = np.asarray(fit_and_quantize(np.float32(points), 2, 32).codes)
    assert max(np.bincount(level_codes).max() for level_codes in codes.T) <= 40
    assert len(np.unique(codes, axis=0)) >= 240


@pytest.mark.parametrize("scale", [0, 1])
def test_fit_residual_kmeans_reconstructs_duplicate_and_zero_points(scale):
    points = np.float32([[0, 0, 0], [1, 2, 3], [-1, -2, -3]]) * scale
    points = np.pad(np.repeat(points, 100, axis=0), ((0, 0), (0, 125)))
    np.testing.assert_allclose(fit_and_quantize(points, 2, 32).codewords.sum(axis=1), points)


def test_fit_residual_kmeans_balanced_shrinks_largest_cluster_with_outliers():
    points = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
    points[:6] *= 100
    unbalanced_sizes, balanced_sizes = (
        np.bincount(fit_and_quantize(points, 1, 8, balanced=balanced).codes[:, 0])
        for balanced in (False, True)
    )
    assert balanced_sizes.max() < unbalanced_sizes.max()


@pytest.fixture(scope="module")
def codeword_clusters():
    """The clusters of a codebook with planted structure, and of one with 9 outliers."""
    rng = np.random.default_rng(0)
    clustered = rng.normal(0, 10, (10, 8))[PLANTED_CLUSTERS] + rng.normal(size=(256, 8))
    with_outliers = rng.normal(size=(256, 8)) * np.where(np.arange(256) < 9, 100, 1)[:, None]
    return np.asarray(cluster_codewords(np.float32([clustered, with_outliers]), jax.random.key(0)))


def test_cluster_codewords_recovers_planted_clusters(codeword_clusters):
    clusters = codeword_clusters[0]
    expected = PLANTED_CLUSTERS[:, None] == PLANTED_CLUSTERS
    np.testing.assert_array_equal(clusters[:, None] == clusters, expected)


def test_cluster_codewords_bounds_cluster_sizes(codeword_clusters):
    sizes = np.bincount(codeword_clusters[1], minlength=10)
    assert 10 <= sizes.min() <= sizes.max() <= 60


def test_fit_mean_codebooks_recovers_additive_codewords():
    codes = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    points = np.float32([10, 20])[codes[:, :1]] + np.float32([-1, 1])[codes[:, 1:]]
    assert fit_mean_codebooks(points, codes, 3)[..., 0].tolist() == [[10, 20, 0], [-1, 1, 0]]


@pytest.fixture(scope="module")
def restarted_codebooks():
    """The result for a codebook of the first 4 points and 4 unused codewords."""
    codebooks = np.concatenate([POINTS[:4], np.full((4, 3), 50, np.float32)])[None]
    return restart_dead_codes(POINTS, codebooks, jax.random.key(0))


def test_restart_dead_codes_preserves_used_codewords(restarted_codebooks):
    np.testing.assert_array_equal(restarted_codebooks[0, :4], POINTS[:4])


def test_restart_dead_codes_spreads_nearly_orthogonal_points_over_codes():
    points = np.random.default_rng(0).normal(size=(300, 128)).astype(np.float32)
    codebooks = np.full((1, 32, 128), 50, np.float32)
    codebooks[0, 0] = 0
    codebooks = restart_dead_codes(points, codebooks, jax.random.key(0))
    assert np.bincount(quantize_residuals(points, codebooks).codes[:, 0]).max() <= 40


def test_restart_dead_codes_replaces_unused_codewords(restarted_codebooks):
    assert len(np.unique(quantize_residuals(POINTS, restarted_codebooks).codes)) == 8
