"""Per-user test metrics of runs and baselines."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.markdown import format_mean
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.baselines.tuning import rank_with_baselines
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.evaluation.statistics import summarize_metric
from soda_jax.evaluation.tables import format_ranker_name

type UserMetrics = dict[str, np.ndarray]
"""`recall` and `ndcg` at 10 for every user. With `unseen_` in front, seen items are excluded."""
type SeedMetrics = dict[str, np.ndarray]
"""The same, as `[seed, user]` arrays."""

METRIC_TITLES = {
    "recall": "Recall@10",
    "ndcg": "NDCG@10",
    "unseen_recall": "Recall@10, seen excluded",
    "unseen_ndcg": "NDCG@10, seen excluded",
}
_CUTOFF = 10


def score_rankings(held_out: HeldOutSet, rankings: np.ndarray, prefix: str = "") -> UserMetrics:
    metrics = held_out.score_users(rankings)
    return {prefix + name: metrics[f"{name}@{_CUTOFF}"] for name in ("recall", "ndcg")}


def score_ranker(held_out: HeldOutSet, rank_items: Callable[[bool], np.ndarray]) -> UserMetrics:
    """Score `rank_items(exclude_seen)` with seen items ranked, and with them excluded."""
    with_seen = score_rankings(held_out, rank_items(False))
    return with_seen | score_rankings(held_out, rank_items(True), "unseen_")


def score_baselines(dataset: Dataset) -> dict[str, UserMetrics]:
    """Tune and score every baseline, by its title."""
    held_out = HeldOutSet.from_dataset(dataset, "test")
    return {
        format_ranker_name(name): score_ranker(
            held_out, lambda key, tuned=tuned: tuned[key].rankings
        )
        for name, tuned in rank_with_baselines(dataset, "test", held_out.histories).items()
    }


def stack_seeds(runs: Sequence[UserMetrics]) -> SeedMetrics:
    return {name: np.array([metrics[name] for metrics in runs]) for name in runs[0]}


def format_seed_mean(values: np.ndarray) -> str:
    """Format the mean of a `[seed, user]` array, with its interval if there are several seeds."""
    mean, margin, _ = summarize_metric(values).over_seeds
    return format_mean(mean, margin)
