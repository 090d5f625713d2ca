"""Formats the results as Markdown, with each target met or missed."""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from harness.markdown import format_table
from study.plan import ORIGINAL_PAPERS, SODA_PAPER

from gpu.plan import METHOD_TITLES, TASKS
from gpu.rates import ADAMW_NAME, COMPILED_PREFIX, EAGER_PREFIX, MUON_NAME
from gpu.task import Result, read_attempts, read_result

type Results = Mapping[str, Result]
"""By task name. A task without a result has an empty one."""

_NOT_MEASURED = "not measured"


class Target(NamedTuple):
    title: str
    value: float | None
    bound: float
    unit: str
    is_minimum: bool = False

    def format_cells(self) -> list[str]:
        target = f"{'≥' if self.is_minimum else '≤'} {self.bound:g}{self.unit}"
        if self.value is None:
            return [self.title, "", target, _NOT_MEASURED]
        is_met = self.value >= self.bound if self.is_minimum else self.value <= self.bound
        return [self.title, f"{self.value:.2f}{self.unit}", target, "met" if is_met else "missed"]


def _divide_values(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _compute_speedup(result: Result, name: str, peer_prefix: str) -> float | None:
    """Return the ratio to the fastest peer whose name starts with `peer_prefix`."""
    rates = result.get("rates", {})
    peer_rates = [rate for peer, rate in rates.items() if peer.startswith(peer_prefix)]
    return _divide_values(rates.get(name), max(peer_rates, default=None))


def _get_sweep_seconds(result: Result) -> float | None:
    """Return None if any trial failed, since that one took less time."""
    if not result or result["finished_count"] < result["trial_count"]:
        return None
    return result.get("sweep_seconds", result["seconds"])


def _iterate_targets(results: Results) -> Iterator[Target]:
    for name in (ADAMW_NAME, MUON_NAME):
        for prefix, bound in ((EAGER_PREFIX, 5), (COMPILED_PREFIX, 2)):
            speedup = _compute_speedup(results["training_rates"], name, prefix)
            yield Target(f"Training {name} / {prefix.lower()}", speedup, bound, "x", True)
    speedup = _compute_speedup(results["search_rates"], MUON_NAME, EAGER_PREFIX)
    yield Target("Beam 30 / eager peer", speedup, 20, "x", True)
    for layout in ("published", "one_pass"):
        seconds = (_get_sweep_seconds(results[f"trials_{layout}_{count}"]) for count in (16, 1))
        title = f"16 trials / 1 trial, {layout.replace('_', '-')} layout"
        yield Target(title, _divide_values(*seconds), 4, "x")
    soda, tiger = results["epochs_soda_tiger"], results["epochs_tiger"]
    ratio = _divide_values(soda.get("epoch_seconds"), tiger.get("epoch_seconds"))
    yield Target("SODA-T's epoch with alternation / TIGER's", ratio, 1.15, "x")
    for title, result in (("TIGER", tiger), ("SODA-T", soda)):
        seconds = result.get("first_step_seconds")
        yield Target(f"Cold start to the first recommender step, {title}", seconds, 30, " s")
    minutes = _divide_values(_get_sweep_seconds(results["grid"]), 60)
    yield Target("The soda_paper grid, one-pass layout", minutes, 9, " min")


def _format_rates(title: str, result: Result) -> str:
    rows = [[name, f"{rate:,.0f}"] for name, rate in result.get("rates", {}).items()]
    for name, error in result.get("errors", {}).items():
        rows.append([name, f"{_NOT_MEASURED}: {_escape_cell(error)}"])
    return format_table([title, "Median"], rows)


def _escape_cell(text: str) -> str:
    return text.replace("|", r"\|")


def _format_seconds(result: Result) -> str:
    seconds = result.get("sweep_seconds", result["seconds"])
    return f"{seconds:,.1f}" + (", with restarts" if result["is_resumed"] else "")


def _format_times(results: Results) -> str:
    rows = []
    for name, result in results.items():
        if "epoch_seconds" in result:
            rows.append([f"{name}: one epoch", f"{result['epoch_seconds']:.2f}"])
        elif "trial_count" in result:
            counts = "{finished_count} of {trial_count} finished".format(**result)
            rows.append([f"{name}: {counts}", _format_seconds(result)])
    return format_table(["Wall time", "Seconds"], rows)


def _format_accuracy(results: Results) -> str:
    recipes = {name: (title, SODA_PAPER[title][0]) for name, title in METHOD_TITLES.items()}
    recipes["tiger_paper"] = "tiger_paper.gin", ORIGINAL_PAPERS["TIGER"][0]
    recipes["default"] = "default.gin", None
    rows = []
    for name, (title, paper_recall) in recipes.items():
        cells = [_NOT_MEASURED, "", "", ""]
        if result := results[name]:
            cells = [f"{result['test'][metric]:.4f}" for metric in ("recall@10", "ndcg@10")]
            cells += ["{best_epoch} of {last_epoch}".format(**result), _format_seconds(result)]
        rows.append([title, f"{paper_recall:.4f}" if paper_recall else "", *cells])
    headings = "Paper's Recall@10 on Beauty", "Recall@10", "NDCG@10", "Best epoch", "Seconds"
    return (
        format_table(["Test, seen items ranked", *headings], rows)
        + "\n\nSeconds are from process start to test metrics. The six methods share the device."
    )


def _format_tasks(out: Path, results: Results) -> str:
    """Group the tasks by their hardware and versions, or by the reason that they have no result."""
    names_by_status = collections.defaultdict(list)
    for name, result in results.items():
        attempts = read_attempts(out / name)
        if result:
            status = result["machine"]
        elif attempts.error:
            status = f"Failed with {_escape_cell(attempts.error)}"
        else:
            status = "Interrupted" if attempts.seconds else "Not started"
        names_by_status[status].append(name)
    rows = [[", ".join(names), status] for status, names in names_by_status.items()]
    return format_table(["Tasks", "Machine or status"], rows)


def format_tables(out: Path) -> str:
    results = {name: read_result(out / name) for name in TASKS}
    targets = [target.format_cells() for target in _iterate_targets(results)]
    return "\n\n".join(
        (
            format_table(["Figure", "Measured", "Target", "Status"], targets),
            _format_rates("Training, targets/s", results["training_rates"]),
            _format_rates("Beam 30, users/s", results["search_rates"]),
            _format_times(results),
            _format_accuracy(results),
            _format_tasks(out, results),
        )
    )
