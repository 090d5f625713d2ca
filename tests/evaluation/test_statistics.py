"""Tests of paired significance tests."""

import numpy as np
import pytest
from scipy import stats

from soda_jax.evaluation.statistics import summarize_paired_difference

VALUES, BASE = np.float64(np.random.default_rng(0).random((2, 3, 500)) < [[[0.3]], [[0.25]]])


@pytest.mark.parametrize(("field", "axis"), [("over_users", 0), ("over_seeds", 1)])
def test_summarize_paired_difference_matches_scipy(field, axis):
    estimate = getattr(summarize_paired_difference(VALUES, BASE), field)
    expected = stats.ttest_rel(VALUES.mean(axis), BASE.mean(axis))
    assert estimate.p == pytest.approx(expected.pvalue)
    assert estimate.mean + estimate.margin == pytest.approx(expected.confidence_interval().high)


def test_summarize_paired_difference_omits_seed_p_value_for_unequal_seed_counts():
    assert summarize_paired_difference(VALUES, BASE[:1]).over_seeds.p is None


def test_summarize_paired_difference_gives_p_value_one_for_equal_values():
    assert summarize_paired_difference(VALUES, VALUES).over_users == (0, 0, 1)
