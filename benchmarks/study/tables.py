"""The study's tables in docs/accuracy.md."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from harness.machine import describe_machine
from harness.markdown import format_table, replace_blocks
from harness.scoring import (
    METRIC_TITLES,
    SeedMetrics,
    format_seed_mean,
    score_baselines,
    stack_seeds,
)

from soda_jax.data.dataset import Dataset
from soda_jax.runs.metrics_log import SELECTION_METRIC, read_best_validation, read_metrics
from soda_jax.workflows.run_store import RunStore
from study.effects import format_effects
from study.metrics import evaluate_cold_start, evaluate_decodings, score_on_beauty, score_on_pet
from study.plan import (
    ABLATIONS,
    BEST_PUBLISHED_RECALLS,
    ID_TYPES,
    INTERPRETATIONS,
    METHODS,
    ORIGINAL_PAPERS,
    SODA_PAPER,
)
from study.plots import get_trials_by_value, plot_sensitivity
from study.runs import Study

logger = logging.getLogger(__name__)

type Column = Mapping[str, str]
"""Cells by row name."""

_METRICS = "recall", "ndcg", "unseen_recall"


def format_paper_column(results: Mapping[str, tuple[float, float]]) -> Column:
    return {name: f"{recall:.4f} / {ndcg:.4f}" for name, (recall, ndcg) in results.items()}


PAPER_COLUMNS = {
    "SODA's paper": format_paper_column(SODA_PAPER),
    "Original paper": format_paper_column(ORIGINAL_PAPERS),
}


def format_scores(
    title: str, scores: Mapping[str, SeedMetrics], extra_columns: Mapping[str, Column]
) -> str:
    rows = (
        [
            name,
            *(format_seed_mean(metrics[metric]) for metric in _METRICS),
            *(column.get(name, "") for column in extra_columns.values()),
        ]
        for name, metrics in scores.items()
    )
    return format_table([title, *(METRIC_TITLES[name] for name in _METRICS), *extra_columns], rows)


def _score_baselines(store: RunStore) -> dict[str, SeedMetrics]:
    baselines = score_baselines(Dataset.load(store.data))
    return {name: stack_seeds([metrics]) for name, metrics in baselines.items()}


def _format_trials(study: Study) -> str:
    def iterate_rows(method: str) -> Iterator[tuple[str, ...]]:
        trials = study.tune_method(method).trials
        best_scores = max(outcome.scores for _, outcome in trials)
        for change, outcome in trials:
            settings = change or METHODS[method].base_settings
            score = f"{outcome.scores[0]:.4f}" if outcome.scores else "failed"
            yield (
                "" if change else method,
                ", ".join(f"`{name}={value}`" for name, value in settings.items()),
                f"**{score}**" if outcome.scores == best_scores else score,
            )

    headings = "Method", "Base settings, then one change per trial", "Validation NDCG@10"
    return format_table(headings, (row for method in METHODS for row in iterate_rows(method)))


def _format_entropies(study: Study) -> str:
    rows = []
    for tau, outcome in get_trials_by_value(study, "SODA_TAU").items():
        last_epoch = [line for line in read_metrics(outcome.runs[0]) if "soda" in line][-1]
        entropies = (
            ", ".join(f"{last_epoch[f'soda_{side}_entropy_{level}']:.1f}" for level in (1, 2, 3))
            for side in ("target", "history")
        )
        rows.append([f"{tau:g}", *entropies, f"{last_epoch['soda']:.3f}"])
    headings = "τ", "Target, levels 1 to 3", "History, levels 1 to 3", "SODA's loss"
    return format_table(headings, rows)


def _format_interpretations(study: Study) -> str:
    rows = (
        (name, f"{read_best_validation(study.train_on_beauty(name)[0])[SELECTION_METRIC]:.4f}")
        for name in ("TIGER", "SODA-T", *INTERPRETATIONS)
    )
    return format_table(("Seed 0", "Validation NDCG@10"), rows)


def _format_decodings(study: Study) -> str:
    rows = (
        (
            name,
            f"{metrics['recall@10']:.4f}",
            ", ".join(
                f"{metrics[key]:.1%}" for key in ("invalid@10", "invalid@20") if key in metrics
            ),
            ", ".join(f"{value:.2f}" for key, value in metrics.items() if "entropy" in key),
        )
        for name, metrics in evaluate_decodings(study, "TIGER").items()
    )
    headings = "Decoding", "Recall@10", "Invalid IDs in the top 10, 20", "Entropy@10, 20, 50"
    return format_table(headings, rows)


def _format_cold_start(study: Study) -> str:
    results = evaluate_cold_start(study, "TIGER")
    rankers = {
        f"TIGER, ε = {float(epsilon):g}": groups for epsilon, groups in results["epsilon"].items()
    }
    rankers["Text nearest neighbours of the latest item"] = results["nearest_neighbours"]
    headings = (
        "Recall@10",
        f"All {results['users']:,} users",
        f"The {results['users_with_new_target']:,} with a new target",
    )
    rows = (
        (name, *(f"{metrics['recall@10']:.4f}" for metrics in groups.values()))
        for name, groups in rankers.items()
    )
    return format_table(headings, rows)


def update_page(study: Study, page: Path) -> None:
    """Replace the study's tables in `page`, and `sensitivity.svg` beside it."""

    def score_names(names: Iterable[str]) -> dict[str, SeedMetrics]:
        return {name: score_on_beauty(study, name) for name in names}

    methods, ablations = score_names(METHODS), score_names(ABLATIONS)
    pet = {name: score_on_pet(study, name) for name in METHODS} | _score_baselines(study.pet)
    gaps = {
        name: f"{methods[name]['recall'].mean() - recall:+.4f}"
        for name, recall in BEST_PUBLISHED_RECALLS.items()
    }
    blocks = {
        "study-machine": f"Hardware: {describe_machine()}.",
        "study-beauty": format_scores(
            "Method",
            methods | _score_baselines(study.beauty),
            {**PAPER_COLUMNS, "Our Recall@10 minus the higher": gaps},
        ),
        "study-pet": format_scores("Method", pet, {}),
        "study-effects": format_effects(methods | ablations),
        "study-ablations": format_scores(
            "SODA-T's ablation", ablations, {"SODA's paper": PAPER_COLUMNS["SODA's paper"]}
        ),
        "study-entropies": _format_entropies(study),
        "study-interpretations": _format_interpretations(study),
        "study-trials": _format_trials(study),
        "study-ids": format_scores(
            "IDs", score_names(ID_TYPES), {"TIGER's paper": PAPER_COLUMNS["Original paper"]}
        ),
        "study-decodings": _format_decodings(study),
        "study-cold-start": _format_cold_start(study),
    }
    replace_blocks(page, blocks)
    plot_sensitivity(study, page.with_name("sensitivity.svg"))
    if methods_to_update := [name for name in METHODS if not study.has_tuned_defaults(name)]:
        logger.warning(
            "The gin files of %s differ from the selected settings; update them or %s.",
            ", ".join(methods_to_update),
            page,
        )
