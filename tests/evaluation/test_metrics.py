"""Tests of ranking metrics and category entropy."""

import collections
import math

import numpy as np
import pytest
from scipy import stats

from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences
from soda_jax.evaluation.metrics import (
    compute_category_entropy,
    compute_coverage,
    compute_target_metrics,
)

rng = np.random.default_rng(0)
RANKINGS, CATEGORIES = rng.integers(-1, 30, (8, 50)), rng.choice(["", *"abcd"], 30).tolist()


def compute_expected_entropies(rankings, categories):
    def compute_entropy(items):
        counts = collections.Counter(categories[item] for item in items if item >= 0)
        return stats.entropy([count for category, count in counts.items() if category])

    return {
        f"entropy@{cutoff}": np.mean([compute_entropy(row[:cutoff]) for row in rankings.tolist()])
        for cutoff in (10, 20, 50)
    }


@pytest.mark.parametrize("cutoff", [5, 10, 20])
@pytest.mark.parametrize("basket", [[1], [6, 20], [21, 99], [2, 3, 5, 8, 13, 21, 34]])
def test_compute_target_metrics_matches_definitions(cutoff, basket):
    """An item's index is its rank."""
    metrics = compute_target_metrics(np.arange(1, 31)[None], Sequences.from_lists([basket], "u"))
    ranks = [rank for rank in basket if rank <= cutoff]
    gain, ideal_gain = (
        sum(1 / math.log2(rank + 1) for rank in hit_ranks)
        for hit_ranks in (ranks, range(1, min(len(basket), cutoff) + 1))
    )
    expected = {
        "recall": len(ranks) / len(basket),
        "ndcg": gain / ideal_gain,
        "precision": len(ranks) / cutoff,
        "mrr": 1 / min(ranks, default=math.inf),
    }
    assert {name: metrics[f"{name}@{cutoff}"].item() for name in expected} == pytest.approx(
        expected
    )


def test_compute_coverage_counts_distinct_items_within_cutoff():
    assert compute_coverage(RANKINGS[:2], 60) == {
        f"coverage@{cutoff}": len(set(RANKINGS[:2, :cutoff].flat) - {-1}) / 60
        for cutoff in (5, 10, 20)
    }


def test_compute_category_entropy_matches_scipy():
    expected = compute_expected_entropies(RANKINGS, CATEGORIES)
    assert compute_category_entropy(RANKINGS, CATEGORIES) == pytest.approx(expected)


def test_compute_category_entropy_accepts_categories_of_loaded_dataset(shop_data):
    categories = Dataset.load(shop_data).categories
    rankings = np.random.default_rng(0).integers(len(categories), size=(8, 50))
    expected = compute_expected_entropies(rankings, list(categories))
    assert min(expected.values()) > 1
    assert compute_category_entropy(rankings, categories) == pytest.approx(expected)


def test_compute_category_entropy_omits_cutoffs_above_ranking_length():
    entropies = compute_category_entropy(RANKINGS[:, :30], CATEGORIES)
    assert list(entropies) == ["entropy@10", "entropy@20"]


@pytest.mark.parametrize("categories", [(), [""] * 30])
def test_compute_category_entropy_is_empty_without_categories(categories):
    assert compute_category_entropy(RANKINGS, categories) == {}
