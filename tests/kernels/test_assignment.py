"""Tests of the balanced assignment kernels: Sinkhorn and size bounds."""

import numpy as np
import oracles
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from soda_jax.kernels.bounded_assignment import assign_with_size_bounds
from soda_jax.kernels.sinkhorn import assign_balanced_codes

MIN_SIZE, MAX_SIZE = 4, 14


def generate_skewed_distances(seed, point_count, cluster_count):
    rng = np.random.default_rng(seed)
    centroids = rng.normal(size=(cluster_count, 4)) * rng.uniform(0.2, 3, (cluster_count, 1))
    return cdist(rng.normal(size=(point_count, 4)), centroids, "sqeuclidean").astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("included_fraction", [0.02, 0.9])
def test_assign_balanced_codes_matches_float64_on_rows_in_mask(seed, included_fraction):
    distances = generate_skewed_distances(seed, 1024, 256)
    row_mask = np.random.default_rng(seed).random(1024) < included_fraction
    distances[~row_mask] *= 100
    plan = oracles.compute_sinkhorn_plan(distances[row_mask])
    codes = np.asarray(assign_balanced_codes(distances, row_mask, 0.003))[row_mask]
    np.testing.assert_allclose(plan[np.arange(len(plan)), codes], plan.max(axis=1), rtol=1e-3)
    assert (codes != distances[row_mask].argmin(axis=1)).any()


@pytest.mark.parametrize("seed", range(10))
def test_assign_with_size_bounds_satisfies_bounds(seed):
    distances = generate_skewed_distances(seed, 60, 6)
    sizes = np.bincount(assign_with_size_bounds(-distances, MIN_SIZE, MAX_SIZE), minlength=6)
    assert MIN_SIZE <= sizes.min() <= sizes.max() <= MAX_SIZE


@pytest.mark.parametrize("seed", range(10))
def test_assign_with_size_bounds_is_within_20_percent_of_optimal_cost(seed):
    distances = generate_skewed_distances(seed, 60, 6)
    codes = assign_with_size_bounds(-distances, MIN_SIZE, MAX_SIZE)
    # The exact optimum matches points to MAX_SIZE slots per cluster. A large negative cost forces
    # the first MIN_SIZE slots to be filled.
    required_mask = np.arange(6 * MAX_SIZE) % MAX_SIZE < MIN_SIZE
    slot_costs = np.repeat(np.float64(distances), MAX_SIZE, axis=1) - 1e6 * required_mask
    optimal_codes = linear_sum_assignment(slot_costs)[1] // MAX_SIZE
    rows = np.arange(60)
    assert distances[rows, codes].sum() <= 1.2 * distances[rows, optimal_codes].sum()


def test_assign_with_size_bounds_equals_argmax_when_bounds_are_inactive():
    distances = generate_skewed_distances(0, 60, 6)
    np.testing.assert_array_equal(
        assign_with_size_bounds(-distances, 0, 60), distances.argmin(axis=1)
    )


def test_assign_with_size_bounds_satisfies_bounds_with_tied_scores():
    codes = assign_with_size_bounds(np.zeros((60, 6), np.float32), 10, 10)
    assert np.bincount(codes).tolist() == [10] * 6
