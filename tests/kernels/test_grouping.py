"""Tests of sums within groups that may span rows."""

import collections

import jax
import numpy as np
import pytest

from soda_jax.kernels.grouping import Groups


@jax.jit(static_argnums=3)
def sum_within_groups(keys, mask, values, table_size):
    groups = Groups.from_keys(keys, mask, table_size)
    return groups.sum_within_groups(values * mask), groups.get_ids()


@pytest.mark.parametrize("table_size", [3, 64])
@pytest.mark.parametrize("seed", range(10))
def test_sum_within_groups_splits_by_row_only_what_overflows_the_table(table_size, seed):
    rng = np.random.default_rng(seed)
    keys = (2**32 - 1 - rng.integers(2 + 3 * seed, size=(6, 5))).astype(np.uint32)
    mask, values = rng.random(keys.shape) < 0.8, rng.integers(100, size=keys.shape)
    targets = list(zip(*np.nonzero(mask), strict=True))
    row_counts = collections.Counter(key for key, _ in {(keys[x], x[0]) for x in targets})
    table = sorted(key for key, count in row_counts.items() if count > 1)[:table_size]
    names = {x: (keys[x], None if keys[x] in table else x[0]) for x in targets}

    sums, ids = map(np.asarray, sum_within_groups(keys, mask, values, table_size))
    for target in targets:
        members = [x for x in targets if names[x] == names[target]]
        assert sums[target] == sum(values[x] for x in members)
        assert [x for x in targets if ids[x] == ids[target]] == members
