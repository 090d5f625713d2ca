"""The default recipe's tables in docs/accuracy.md."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness.data import format_counts
from harness.markdown import format_mean, format_table, replace_blocks
from harness.scoring import (
    METRIC_TITLES,
    SeedMetrics,
    UserMetrics,
    format_seed_mean,
    stack_seeds,
)

from records.plan import (
    ABLATION_SEEDS,
    ABLATIONS,
    COMPARISONS,
    SEEDS,
    TIE_RECIPES,
    get_tie_datasets,
)
from records.runs import Records
from soda_jax.evaluation.statistics import summarize_paired_difference
from soda_jax.runs.metrics_log import SELECTION_METRIC, read_best_validation

_BASELINES = "EASE", "Item-kNN", "Transitions", "Buy again", "Recent popularity", "Popularity"


def _score_ranker(records: Records, data: str, name: str, seed: int) -> UserMetrics:
    if name in _BASELINES:
        return records.score_baselines(data)[name]
    return records.score_run(data, name, seed)


def _score_seeds(
    records: Records, data: str, name: str, seeds: Sequence[int] | None = None
) -> SeedMetrics:
    """By default, of the finished seeds. A baseline is deterministic."""
    seeds = [0] if name in _BASELINES else seeds or records.list_finished_seeds(data, name)
    return stack_seeds([_score_ranker(records, data, name, seed) for seed in seeds])


def _format_difference(scores: SeedMetrics, base: SeedMetrics, metric: str) -> str:
    mean, margin, _ = summarize_paired_difference(scores[metric], base[metric]).over_users
    return format_mean(mean, margin, signed=True)


def _format_comparison(records: Records, data: str) -> str:
    def format_means(scores: SeedMetrics, prefix: str = "") -> list[str]:
        means = (format_seed_mean(scores[prefix + metric]) for metric in METRIC_TITLES)
        return [str(len(scores["recall"])), *means]

    default = _score_seeds(records, data, "Default")
    rows = [
        ["**Default**", *format_means(default), ""],
        ["Its beam alone", *format_means(default, "beam_"), ""],
    ]
    finished = (name for name in COMPARISONS[data] if records.list_finished_seeds(data, name))
    for name in (*finished, *_BASELINES):
        scores = _score_seeds(records, data, name)
        lead = _format_difference(default, scores, "unseen_recall")
        rows.append([name, *format_means(scores), lead])
    counts = format_counts(records.load_dataset(data))
    return format_table(
        [counts, "Runs", *METRIC_TITLES.values(), "The default's lead, seen excluded"], rows
    )


def _format_ablations(records: Records) -> str:
    def format_validation(name: str) -> str:
        runs = (records.train_run("Beauty", name, seed) for seed in ABLATION_SEEDS)
        return f"{np.mean([read_best_validation(run)[SELECTION_METRIC] for run in runs]):.4f}"

    metrics = "recall", "ndcg", "beam_recall"
    base = _score_seeds(records, "Beauty", "Default", ABLATION_SEEDS)
    means = (f"{base[metric].mean():.4f}" for metric in metrics)
    rows = [["Default", format_validation("Default"), *means]]
    for name in ABLATIONS:
        scores = _score_seeds(records, "Beauty", name, ABLATION_SEEDS)
        differences = (_format_difference(scores, base, metric) for metric in metrics)
        rows.append([name, format_validation(name), *differences])
    headings = "", "Validation NDCG@10", "Recall@10", "NDCG@10", "Recall@10, beam alone"
    return format_table(headings, rows)


def _format_scorers(records: Records) -> str:
    base, rows = _score_seeds(records, "Beauty", "Default"), []
    seeds = records.list_finished_seeds("Beauty", "Default")
    results_by_seed = [records.ablate_scorers("Beauty", seed) for seed in seeds]
    for name in results_by_seed[0]:
        scores = stack_seeds([results[name] for results in results_by_seed])
        differences = (_format_difference(scores, base, metric) for metric in scores)
        rows.append([f"`{name}`", *map(format_seed_mean, scores.values()), *differences])
    headings = "Without", "Recall@10", "NDCG@10", "Change in Recall@10", "In NDCG@10"
    return format_table(headings, rows)


def _format_ties(records: Records) -> str:
    def score_order(name: str, index: int) -> SeedMetrics:
        return stack_seeds(
            [_score_ranker(records, get_tie_datasets(seed)[index], name, seed) for seed in SEEDS]
        )

    rows = []
    for name in (*TIE_RECIPES, *_BASELINES):
        orders = score_order(name, 0), score_order(name, 1)
        means = (scores[metric].mean() for metric in ("recall", "ndcg") for scores in orders)
        rows.append([name, *(f"{mean:.4f}" for mean in means)])
    return format_table(("", "Recall@10", "Ties shuffled", "NDCG@10", "Ties shuffled"), rows)


def update_page(records: Records, page: Path, datasets: Sequence[str]) -> None:
    """Replace the tables of `datasets` for which there are finished runs."""
    datasets = [data for data in datasets if records.list_finished_seeds(data, "Default")]
    blocks = {
        f"records-{data.lower()}": _format_comparison(records, data)
        for data in COMPARISONS
        if data in datasets
    }
    if "Beauty" in datasets:
        blocks["records-scorers"] = _format_scorers(records)
        if all(records.list_finished_seeds("Beauty", name) for name in ABLATIONS):
            blocks["records-ablations"] = _format_ablations(records)
    if "Instruments" in datasets:
        blocks["records-ties"] = _format_ties(records)
    replace_blocks(page, blocks)
