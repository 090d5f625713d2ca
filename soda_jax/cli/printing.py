"""Command results on standard output, as tables or JSON."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from json import dumps
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from soda_jax.cli.messages import sanitize_text
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.evaluation.tables import (
    abbreviate_metric,
    describe_protocol,
    format_baseline_settings,
    format_ranker_name,
)
lazy from soda_jax.inference.results import Explanation, Recommendations

_MAX_PRINTED_HISTORY_LENGTH, _MAX_PRINTED_CAUSES, _MAX_CAUSE_LENGTH = 3, 3, 40
_PRINTED_METRICS = (
    *(f"{name}@{cutoff}" for name in ("recall", "ndcg") for cutoff in (5, 10, 20)),
    *("precision@10", "mrr@10", "coverage@10"),
)


def _create_console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def _create_table(title: str, label_headers: Sequence[str], value_headers: Sequence[str]) -> Table:
    return Table(
        *(Column(header, overflow="fold") for header in label_headers),
        *(Column(header, justify="right", no_wrap=True) for header in value_headers),
        title=title,
        title_justify="left",
        box=box.SIMPLE,
        padding=(0, 1, 0, 0),
    )


def _format_optional(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def format_counts(dataset: Dataset) -> str:
    return "{users:,} users, {items:,} items and {interactions:,} interactions".format(
        **dataset.counts
    )


def print_results(
    results: dict[str, Any], as_json: bool, print_table: Callable[[dict[str, Any]], None]
) -> None:
    if as_json:
        print(dumps(results))
    else:
        print_table(results)


def _format_protocol(results: Mapping[str, Any]) -> str:
    return describe_protocol(results).capitalize()


def _select_exclusion(results: Mapping[str, Any], exclude_seen: bool) -> Mapping[str, Any]:
    if exclude_seen:
        return results["exclude_seen"]
    return {name: value for name, value in results.items() if name != "exclude_seen"}


def _create_compact_table(label_header: str, value_headers: Sequence[str]) -> Table:
    """Return a table without borders, so that nine metrics fit in 80 columns."""
    columns = (Column(header, justify="right", no_wrap=True) for header in value_headers)
    return Table(label_header, *columns, box=None, padding=(0, 0, 0, 1), pad_edge=False)


def _iterate_metric_tables(results: Mapping[str, Any]) -> Iterator[Table]:
    opponents = {format_ranker_name(name): results[name] for name in results["paired_tests"]}
    for exclude_seen, label in ((False, "Seen ranked"), (True, "Seen excluded")):
        table = _create_compact_table(label, list(map(abbreviate_metric, _PRINTED_METRICS)))
        for ranker, metrics in {"This run": results, **opponents}.items():
            *values, coverage = map(_select_exclusion(metrics, exclude_seen).get, _PRINTED_METRICS)
            table.add_row(ranker, *(f"{value:.4f}" for value in values), f"{coverage:.0%}")
        yield table


def _create_paired_test_table(paired_tests: Mapping[str, Any]) -> Table:
    headers = (
        header for label in ("Ranked", "Excl.") for header in (f"{label}\nR@10", "p", "N@10", "p")
    )
    table = _create_compact_table("This run's gain\nover", list(headers))
    for name, tests in paired_tests.items():
        cells = []
        for exclude_seen in (False, True):
            for test in _select_exclusion(tests, exclude_seen).values():
                p = "<.001" if test["p"] < 0.001 else f"{test['p']:.3f}"
                cells += [f"{test['difference']:+.4f}", p]
        table.add_row(format_ranker_name(name), *cells)
    return table


def _create_settings_table(baseline_settings: Mapping[str, Any]) -> Table:
    label_column = Column("Tuned settings", no_wrap=True)
    table = Table(label_column, "Seen ranked", "Seen excluded", box=None, pad_edge=False)
    for name, settings in baseline_settings.items():
        columns = [_select_exclusion(settings, exclude_seen) for exclude_seen in (False, True)]
        if any(columns):
            table.add_row(format_ranker_name(name), *map(format_baseline_settings, columns))
    return table


def print_metrics(results: Mapping[str, Any]) -> None:
    console, tables = _create_console(), list(_iterate_metric_tables(results))
    console.print(f"{_format_protocol(results)}, beam {results['beam']}.")
    default = "excluded" if results["exclude_seen_by_default"] else "ranked"
    console.print(f"By default, this run recommends with seen items {default}.\n")
    if results["paired_tests"]:
        tables.append(_create_paired_test_table(results["paired_tests"]))
    if "baseline_settings" in results:
        tables.append(_create_settings_table(results["baseline_settings"]))
    for table in tables:
        console.print(table, "")
    if counts := results.get("prediction_counts"):
        console.print(
            "Predictions: {missing_targets:,} target(s) without a list count as misses, including "
            "all of {missing_users:,} user(s); {unused_lists:,} unused list(s); "
            "{unknown_items:,} unknown item(s).\n".format(**counts)
        )
    for prefix, label, template in (
        ("invalid@", "IDs without an item", "{:.1%}"),
        ("entropy@", "Entropy of categories, in nats", "{:.2f}"),
    ):
        entries = [
            f"{template.format(value)} in the top {name.removeprefix(prefix)}"
            for name, value in results.items()
            if name.startswith(prefix)
        ]
        if entries:
            console.print(f"{label}: {', '.join(entries)}.\n")


def print_sweep(results: Mapping[str, Any], sweep_directory: str) -> None:
    best_trial = results["best"]
    settings = best_trial["settings"]
    table = _create_table("Validation NDCG@10", [*settings, "Status"], ("Mean", "95%, seeds"))
    for trial in sorted(results["trials"], key=lambda trial: -(trial["valid_ndcg@10"] or 0)):
        table.add_row(
            *trial["settings"].values(),
            trial["status"],
            _format_optional(trial["valid_ndcg@10"], "{:.4f}"),
            _format_optional(trial["margin"], "±{:.4f}"),
        )
    console = _create_console()
    console.print(f"{_format_protocol(results)}, seen items ranked.", table, sep="\n")
    overrides = shlex.join(f"--gin.{name}={value}" for name, value in settings.items())
    runs = ", ".join(str(Path(sweep_directory, run)) for run in best_trial["runs"])
    console.print(f"Best: {overrides}, in {runs}" if overrides else f"Runs: {runs}", soft_wrap=True)


def print_comparison(results: Mapping[str, Any]) -> None:
    for name, log in results["logs"].items():
        if len(results["logs"]) > 1:
            heading = f"Log {name} ({log['data']})"
            _create_console().print(sanitize_text(heading), end="\n\n", soft_wrap=True)
        _print_log_comparison({**results, **log})


def _print_log_comparison(results: Mapping[str, Any]) -> None:
    seen_label = "excluded" if results["exclude_seen"] else "ranked"
    headers = "Seeds", "Mean", "Seeds ±", "Gain", "Users ±", "p, users", "p, seeds"
    for metric in ("recall@10", "ndcg@10"):
        title = (
            f"{abbreviate_metric(metric)}, seen items {seen_label}, 95% intervals\n"
            f"{_format_protocol(results)}"
        )
        table = _create_table(title, ["Runs"], headers)
        for name, run in results["runs"].items():
            statistics, difference = run[metric], run[metric].get("difference", {})
            table.add_row(
                sanitize_text(name),
                str(run["seeds"]),
                f"{statistics['mean']:.4f}",
                _format_optional(statistics["margin_over_seeds"], "{:.4f}"),
                _format_optional(difference.get("mean"), "{:+.4f}"),
                _format_optional((difference or statistics)["margin_over_users"], "{:.4f}"),
                _format_optional(difference.get("p_over_users"), "{:.2g}"),
                _format_optional(difference.get("p_over_seeds"), "{:.2g}"),
            )
        _create_console().print(table)


def print_cold_start(results: Mapping[str, Any]) -> None:
    title = "{new_items:,} new items, the targets of {users_with_new_target:,} users\n".format(
        **results
    ) + _format_protocol(results)
    table = _create_table(title, ["Ranker"], ("R@10, all", "N@10, all", "R@10, new", "N@10, new"))
    rows = {
        f"This run, epsilon {epsilon}": metrics_by_group
        for epsilon, metrics_by_group in results["epsilon"].items()
    }
    rows["Nearest neighbours"] = results["nearest_neighbours"]
    for ranker, metrics_by_group in rows.items():
        values = (value for metrics in metrics_by_group.values() for value in metrics.values())
        table.add_row(ranker, *(f"{value:.4f}" for value in values))
    _create_console().print(table)


def print_recommendations(
    history: Sequence[str], recommendations: Recommendations, titles: Mapping[str, str]
) -> None:
    console = _create_console()
    omitted_count = len(history) - _MAX_PRINTED_HISTORY_LENGTH
    if recommendations.popular:
        console.print("With no history, the most popular items:")
    elif omitted_count > 0:
        console.print(f"After {omitted_count} earlier item(s) and:")
    else:
        console.print("After:")
    for item_id in history[-_MAX_PRINTED_HISTORY_LENGTH:]:
        label = sanitize_text(titles[item_id] or item_id)
        console.print(f"  {label}", no_wrap=True, overflow="ellipsis")
    console.print(_create_item_table(recommendations, titles, "Score"))


def print_similar_items(
    item_id: str, neighbors: Recommendations, titles: Mapping[str, str]
) -> None:
    console = _create_console()
    label = sanitize_text(titles[item_id] or item_id)
    console.print(f"Similar to {label}:", no_wrap=True, overflow="ellipsis")
    console.print(_create_item_table(neighbors, titles, "Cosine"))


def _create_item_table(
    recommendations: Recommendations, titles: Mapping[str, str], score_header: str
) -> Table:
    table = Table(Column("Item", overflow="fold"), score_header, "Title", box=box.SIMPLE)
    for rank, item_id in enumerate(recommendations.items):
        lines = [titles[item_id]]
        if recommendations.explanations:
            lines += _format_explanation(recommendations.explanations[rank], titles)
        text = "\n".join(map(sanitize_text, filter(None, lines)))
        table.add_row(sanitize_text(item_id), f"{recommendations.scores[rank]:.2f}", text)
    return table


def _format_explanation(explanation: Explanation, titles: Mapping[str, str]) -> list[str]:
    """Return a line for each of the history items that raise the score most, and one of scorers."""

    def select_causes(effects: Mapping[str, float]) -> list[tuple[str, float]]:
        return [pair for pair in effects.items() if round(pair[1], 2) > 0][:_MAX_PRINTED_CAUSES]

    lines = []
    for item_id, effect in select_causes(explanation.history):
        label = titles[item_id] or item_id
        suffix = "..." * (len(label) > _MAX_CAUSE_LENGTH)
        lines.append(f"  {effect:+.2f} after {label[:_MAX_CAUSE_LENGTH]}{suffix}")
    scorers = ", ".join(f"{name} {x:+.2f}" for name, x in select_causes(explanation.scorers))
    return [*lines, f"  {scorers}"] if scorers else lines
