"""Tests of the two ways to resolve ID collisions."""

import itertools

import numpy as np
import oracles
import pytest

from soda_jax.errors import SodaError
from soda_jax.tokenization.last_codes import assign_unique_last_codes
from soda_jax.tokenization.semantic_ids import append_collision_token


def create_colliding_codes(seed):
    rng = np.random.default_rng(seed)
    large_groups = rng.choice([0, 1, 5], size=(3, 3)).repeat(rng.integers(1, 150, 3), axis=0)
    return rng.permutation(np.concatenate([large_groups, rng.integers(6, size=(80, 3))]))


@pytest.mark.parametrize("seed", range(30))
def test_append_collision_token_returns_distinct_ids_in_range(seed):
    codes = create_colliding_codes(seed)
    ids = append_collision_token(codes, 6)
    assert len(np.unique(ids, axis=0)) == len(codes)
    assert ids.min() >= 0
    assert ids.max() < 6


@pytest.mark.parametrize("seed", range(30))
def test_append_collision_token_changes_codes_only_on_overflow(seed):
    codes = create_colliding_codes(seed)
    ids = append_collision_token(codes, 6)
    for item, item_codes in enumerate(codes):
        duplicate_count = (codes[:item] == item_codes).all(axis=1).sum()
        assert duplicate_count >= 6 or ids[item].tolist() == [*item_codes, duplicate_count]


def test_append_collision_token_separates_100_000_equal_codes():
    ids = append_collision_token(np.full((100_000, 3), 255), 256)
    assert len(np.unique(ids, axis=0)) == 100_000
    assert (ids[:, 0] == 255).all()


def test_append_collision_token_rejects_more_items_than_ids():
    with pytest.raises(SodaError, match="codebook_size"):
        append_collision_token(np.zeros((9, 2), int), 2)


@pytest.mark.parametrize("seed", range(10))
def test_assign_unique_last_codes_minimizes_squared_error(seed):
    rng = np.random.default_rng(seed)
    latents, codebooks = rng.normal(size=(30, 3)), rng.normal(size=(3, 4, 3))
    codes = oracles.compute_codes(latents, codebooks)
    ids = assign_unique_last_codes(codes, latents, codebooks)
    assert len(np.unique(codes, axis=0)) < len(np.unique(ids, axis=0)) == 30

    def compute_error(group, last_codes):
        group_codes = np.column_stack([ids[group, :2], last_codes])
        return np.sum((latents[group] - oracles.sum_codewords(group_codes, codebooks)) ** 2)

    for prefix in np.unique(codes[:, :2], axis=0):
        group = np.flatnonzero((codes[:, :2] == prefix).all(axis=1))[:4]
        assert (ids[group, :2] == prefix).all()
        assignments = itertools.permutations(range(4), len(group))
        min_error = min(compute_error(group, last_codes) for last_codes in assignments)
        assert compute_error(group, ids[group, 2]) == pytest.approx(min_error)
