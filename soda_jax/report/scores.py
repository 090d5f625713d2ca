"""Summarizes runs and baselines on the same held-out users, overall and by user group."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.baselines.histories import split_rows
from soda_jax.evaluation.baselines.tuning import rank_with_baselines
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.evaluation.metrics import compute_coverage
from soda_jax.evaluation.statistics import Estimate, estimate_mean

MAX_TARGETS = 25_000
MAX_BASELINE_EVENTS = 10_000_000
_EVENTS_PER_BLOCK = 2**20
_GROUP_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.95)
_PRIMARY_METRIC = "recall@10"


class RankerMetrics(NamedTuple):
    by_user: Mapping[str, Float[np.ndarray, " user"]]
    coverage: dict[str, float]
    hits: Bool[np.ndarray, " target_item"]
    """Whether each item of each target is in the top 10."""


class GroupedRecall(NamedTuple):
    labels: list[str]
    user_counts: list[int]
    recalls: list[list[Estimate]]
    """Recall@10 by recommender and group."""


class AccuracyTable(NamedTuple):
    """Lists have one entry per run, and then one per baseline."""

    metrics: list[dict[str, Estimate]]
    differences: list[dict[str, Estimate]]
    """From `best_baseline`, paired by user."""
    best_baseline: str
    """By Recall@10."""
    settings: dict[str, dict[str, float]]
    """Of the baselines, by name."""
    by_popularity: GroupedRecall
    by_history: GroupedRecall


class LogScores(NamedTuple):
    split: str
    protocol: str
    counts: dict[str, int]
    user_count: int
    held_out_user_count: int
    target_count: int
    held_out_target_count: int
    repeat_fraction: float
    """Of the targets' items that are in their user's history."""
    baselines: list[str]
    baseline_fraction: float
    """Of the training split's users, on whose events the baselines are fitted."""
    seen_ranked: AccuracyTable
    seen_excluded: AccuracyTable


def sample_held_out_set(dataset: Dataset, split: str) -> HeldOutSet:
    """Return up to `MAX_TARGETS` targets, which are the same for all datasets of one log."""
    return HeldOutSet.from_dataset(dataset, split, MAX_TARGETS)


def _sort_target_items(
    held_out: HeldOutSet, event_counts: Int[np.ndarray, " item"]
) -> tuple[Int[np.ndarray, " target_item"], Int[np.ndarray, " target_item"]]:
    """Sort each target's items by count, which unlike their index is equal in a log's datasets."""
    targets, items = held_out.targets.flatten_events()
    return targets, items[np.lexsort([event_counts[items], targets])]


def score_ranker(
    held_out: HeldOutSet,
    rankings: Int[np.ndarray, "target rank"],
    event_counts: Int[np.ndarray, " item"],
) -> RankerMetrics:
    """Score `rankings`, given every item's count in the training split."""
    targets, items = _sort_target_items(held_out, event_counts)
    hits = (rankings[targets, :10] == items[:, None]).any(axis=1)
    coverage = compute_coverage(rankings, len(event_counts))
    return RankerMetrics(held_out.score_users(rankings), coverage, hits)


def summarize_scores(
    dataset: Dataset, split: str, runs: Sequence[Mapping[bool, RankerMetrics]]
) -> LogScores:
    """Add the baselines to `runs`: metrics on `sample_held_out_set`, by `exclude_seen`."""
    held_out, training = sample_held_out_set(dataset, split), dataset.training
    event_counts = training.count_items(len(dataset.item_ids))
    order = np.random.default_rng(1).permutation(len(training))
    fitted_users = np.sort(order[np.cumsum(training.lengths[order]) <= MAX_BASELINE_EVENTS])
    baselines = rank_with_baselines(dataset, split, held_out.histories, fitted_users)
    targets, items = _sort_target_items(held_out, event_counts)

    def create_table(exclude_seen: bool) -> AccuracyTable:
        rows = [run[exclude_seen] for run in runs] + [
            score_ranker(held_out, baseline[exclude_seen].rankings, event_counts)
            for baseline in baselines.values()
        ]
        best_index = np.argmax([row.by_user[_PRIMARY_METRIC].mean() for row in rows[len(runs) :]])
        base = rows[len(runs) + best_index]
        return AccuracyTable(
            [_estimate_metrics(row) for row in rows],
            [_estimate_metrics(row, base) for row in rows],
            list(baselines)[best_index],
            {name: baseline[exclude_seen].settings for name, baseline in baselines.items()},
            _group_recalls(held_out, [row.hits for row in rows], event_counts[items]),
            _group_recalls(
                held_out, [row.hits for row in rows], held_out.histories.lengths[targets]
            ),
        )

    complete = HeldOutSet.from_dataset(dataset, split)
    return LogScores(
        split=split,
        protocol=held_out.protocol,
        counts=dataset.counts,
        user_count=held_out.user_count,
        held_out_user_count=complete.user_count,
        target_count=held_out.target_count,
        held_out_target_count=complete.target_count,
        repeat_fraction=_count_repeats(held_out) / len(items),
        baselines=list(baselines),
        baseline_fraction=len(fitted_users) / len(training),
        seen_ranked=create_table(False),
        seen_excluded=create_table(True),
    )


def _estimate_metrics(row: RankerMetrics, base: RankerMetrics | None = None) -> dict[str, Estimate]:
    """Estimate the metrics, or their differences from `base`. Coverage has no interval."""
    return {
        name: estimate_mean(values - (base.by_user[name] if base else 0))
        for name, values in row.by_user.items()
    } | {
        name: estimate_mean([value - (base.coverage[name] if base else 0)])
        for name, value in row.coverage.items()
    }


def _count_repeats(held_out: HeldOutSet) -> int:
    """Count the targets' items that are in their histories."""
    count = 0
    for rows in split_rows(held_out.histories.lengths, _EVENTS_PER_BLOCK):
        pairs = held_out.targets[rows].flatten_events(), held_out.histories[rows].flatten_events()
        target_keys, history_keys = (targets << 32 | items for targets, items in pairs)
        count += int(np.isin(target_keys, history_keys).sum())
    return count


def _group_recalls(
    held_out: HeldOutSet,
    hits: Sequence[Bool[np.ndarray, " target_item"]],
    counts: Int[np.ndarray, " target_item"],
) -> GroupedRecall:
    """Bin the targets' items by `counts`, and score each bin as if it held all of them."""
    labels, masks = _bin_counts(counts)
    user_counts, recalls = [], []
    for mask in masks:
        targets, target_indices = np.unique(
            held_out.targets.flatten_events()[0][mask], return_inverse=True
        )
        group, sizes = held_out.select_targets(targets), np.bincount(target_indices)
        by_target = (np.bincount(target_indices, row[mask]) / sizes for row in hits)
        recalls.append([estimate_mean(group.average_within_users(row)) for row in by_target])
        user_counts.append(group.user_count)
    return GroupedRecall(labels, user_counts, list(map(list, zip(*recalls, strict=True))))


def _bin_counts(
    counts: Int[np.ndarray, " element"],
) -> tuple[list[str], list[Bool[np.ndarray, " element"]]]:
    """Bin at quantiles of `counts`. Equal counts share a bin, and 0 has a separate one.

    >>> labels, masks = _bin_counts(np.array([0, 1, 1, 1, 1, 2, 2, 9]))
    >>> labels, [int(mask.sum()) for mask in masks]
    (['0', '1', '2', '9'], [1, 4, 2, 1])
    """
    edges = np.unique([1, *np.quantile(counts, _GROUP_QUANTILES, method="higher")])
    bin_indices = np.searchsorted(edges, counts, side="right")
    masks = [bin_indices == index for index in np.unique(bin_indices)]
    ranges = [(counts[mask].min(), counts[mask].max()) for mask in masks]
    labels = [f"{low:,}" if low == high else f"{low:,}\N{EN DASH}{high:,}" for low, high in ranges]
    return labels, masks
