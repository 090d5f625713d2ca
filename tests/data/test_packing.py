"""Tests for sequence packing."""

import numpy as np
import pytest

from soda_jax.data.packing import plan_rows


@pytest.mark.parametrize("seed", range(20))
def test_plan_rows_assigns_every_length_within_limits(seed):
    rng = np.random.default_rng(seed)
    slot_count, max_segment_count = rng.integers(1, 30), rng.integers(1, 9)
    lengths = np.minimum(rng.geometric(rng.uniform(0.05, 0.9), rng.integers(1, 500)), slot_count)
    plan = plan_rows(lengths, slot_count, max_segment_count)
    assert sorted(plan[plan > 0]) == sorted(lengths)
    assert plan.shape[1] <= max_segment_count
    assert plan.sum(axis=1).max() <= slot_count


def test_plan_rows_pads_under_five_percent():
    lengths = np.minimum(np.random.default_rng(0).geometric(0.15, 20_000), 20)
    assert lengths.sum() / (20 * len(plan_rows(lengths, 20, 20))) > 0.95
