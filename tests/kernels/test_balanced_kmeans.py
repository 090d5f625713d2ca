import jax
import numpy as np
import oracles
import pytest

from soda_jax.kernels.balanced_kmeans import find_bounded_codes, fit_balanced_kmeans


def count_largest_group(codes):
    return np.unique(codes, axis=0, return_counts=True)[1].max()


@pytest.mark.parametrize("seed", range(20))
def test_find_bounded_codes_respects_the_limit_whenever_the_points_fit(seed):
    rng = np.random.default_rng(seed)
    level_count, code_count, limit = rng.integers([1, 2, 1], [4, 13, 5])
    point_count = rng.integers(1, limit * code_count**level_count + 1)
    # Few distinct points, so that most of them compete for the same codes.
    points = rng.normal(size=(seed + 1, 3))[rng.integers(seed + 1, size=point_count)]
    codes = find_bounded_codes(points, rng.normal(size=(level_count, code_count, 3)), limit)
    assert count_largest_group(codes) <= limit
    assert 0 <= codes.min() <= codes.max() < code_count


def test_find_bounded_codes_spreads_points_evenly_if_they_do_not_fit():
    codes = find_bounded_codes(np.zeros((100, 2)), np.ones((1, 20, 2)), 2)
    assert np.bincount(codes[:, 0]).tolist() == [5] * 20


def test_find_bounded_codes_matches_nearest_codewords_below_the_limit():
    rng = np.random.default_rng(0)
    points, codebooks = rng.normal(size=(50, 4)), rng.normal(size=(2, 6, 4))
    expected = oracles.compute_codes(points, codebooks)
    np.testing.assert_array_equal(find_bounded_codes(points, codebooks, 50), expected)


def test_fit_balanced_kmeans_splits_a_dense_cluster_and_keeps_clusters_apart():
    rng, clusters = np.random.default_rng(0), np.repeat([0, 1], [300, 100])
    points = np.float32(rng.normal(size=(400, 8)) + 20 * clusters[:, None])
    codebooks = fit_balanced_kmeans(points, 1, 40, jax.random.key(0))
    codes = find_bounded_codes(points, codebooks, 14)[:, 0]
    assert np.mean(codes == oracles.compute_codes(points, codebooks)[:, 0]) > 0.85
    assert set(codes[clusters == 0]).isdisjoint(codes[clusters == 1])
