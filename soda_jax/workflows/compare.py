"""Compares groups of runs on each interaction log, with paired tests."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from soda_jax.errors import require
from soda_jax.evaluation.evaluate import get_held_out_searcher
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.evaluation.statistics import Summary, summarize_metric, summarize_paired_difference
from soda_jax.evaluation.tables import TableRow, create_table_writer
from soda_jax.inference.recommender import Recommender
from soda_jax.io.filesystem import PathLike
from soda_jax.runs.located_runs import LocatedRun, Paths, group_by_log, list_paths, locate_runs

_logger = logging.getLogger(__name__)


def compare(
    groups: Mapping[str, Paths],
    split: str = "test",
    data: Paths | None = None,
    exclude_seen: bool = False,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Compare groups of runs by means, 95% intervals and paired t-tests, separately on every log.

    Datasets are one log if they have the same users, event sequences and split, whatever their
    text, vectors, imported IDs or catalogue order. Nothing is paired or averaged across logs.

    Args:
        groups: Run directories by method name, one per seed and log. On a log, the first group
            that has a run there is the base, and the other groups get a `difference` from it.
        split: "valid" or "test".
        data: The directories of datasets that have moved since training, in any order.
        exclude_seen: Whether the items of a user's history are excluded from the ranking.
        out: A `.csv` or `.tex` file to write the table to. It replaces only such a table.

    Returns:
        `split`, `exclude_seen` and `logs`. That maps a log's name to its `data` directory, its
        `protocol`, its counts of held-out `targets` and `users`, its `base` and its `runs`: by
        group name, the count of `seeds` and the statistics of every metric. With one log, all but
        `data` and `base` are top-level keys too.

    Raises:
        SodaError: If a run is unfinished or a refit, its dataset is missing, a split has too few
            targets, or an argument is invalid.

    Example:
        `compare({"tiger": [beauty_tiger, pets_tiger], "soda": [beauty_soda, pets_soda]})`
    """
    write_table = None if out is None else create_table_writer(out)
    require(groups, "`groups` is empty; give at least one run.")
    for name, group in groups.items():
        require(group, f"The group {name!r} is empty; give it at least one run.")
    entries = [(name, run) for name, group in groups.items() for run in list_paths(group)]
    runs = locate_runs([run for _, run in entries], split, data)
    check_targets(runs, split)

    logs, rows = {}, list[TableRow]()
    for log_name, indices in group_by_log(runs).items():
        log_groups: dict[str, list[LocatedRun]] = {}
        for index in indices:
            log_groups.setdefault(entries[index][0], []).append(runs[index])
        logs[log_name] = log = _compare_on_log(log_groups, split, exclude_seen)
        rows += _iterate_rows(log_name, log, log_groups, split, exclude_seen)
    if write_table:
        write_table(rows)
        _logger.info("Wrote %s.", out)
    if len(logs) > 1:
        return {"split": split, "exclude_seen": exclude_seen, "logs": logs}
    results = {"split": split} | {key: log[key] for key in ("protocol", "targets", "users")}
    return results | {"exclude_seen": exclude_seen, "runs": log["runs"], "logs": logs}


def check_targets(runs: Sequence[LocatedRun], split: str) -> None:
    """Reject a missing dataset or a split with too few targets, before any scoring."""
    for dataset in {run.data_fingerprint: run.get_dataset() for run in runs}.values():
        HeldOutSet.from_dataset(dataset, split).check_size(split)


def _score_run(
    run: LocatedRun, split: str, exclude_seen: bool
) -> dict[str, Float[np.ndarray, " user"]]:
    """Use the run's dataset: those of one log share their user order, but not item indices."""
    held_out = HeldOutSet.from_dataset(run.get_dataset(), split)
    recommender = Recommender.load_as_trained(run.location)
    searcher = get_held_out_searcher(recommender, run.get_dataset(), split)
    return held_out.score_users(held_out.rank_items(searcher, recommender.beam, exclude_seen))


def _compare_on_log(
    groups: Mapping[str, Sequence[LocatedRun]], split: str, exclude_seen: bool
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    base: dict[str, Float[np.ndarray, "seed user"]] = {}
    for name, group in groups.items():
        by_seed = [_score_run(run, split, exclude_seen) for run in group]
        metrics = {metric: np.stack([seed[metric] for seed in by_seed]) for metric in by_seed[0]}
        results[name] = {"seeds": len(group)}
        for metric, values in metrics.items():
            results[name][metric] = statistics = _serialize_summary(summarize_metric(values))
            if base:
                difference = summarize_paired_difference(values, base[metric])
                statistics["difference"] = _serialize_summary(difference, ("margin", "p"))
        base = base or metrics
    base_name = next(iter(groups))
    return {
        "data": groups[base_name][0].data_location,
        **HeldOutSet.from_dataset(groups[base_name][0].get_dataset(), split).describe_targets(),
        "base": base_name,
        "runs": results,
    }


def _serialize_summary(summary: Summary, fields: Sequence[str] = ("margin",)) -> dict[str, Any]:
    return {"mean": summary.over_users.mean} | {
        f"{field}_{samples}": getattr(estimate, field)
        for samples, estimate in summary._asdict().items()
        for field in fields
    }


def _iterate_rows(
    log_name: str,
    log: Mapping[str, Any],
    groups: Mapping[str, Sequence[LocatedRun]],
    split: str,
    exclude_seen: bool,
) -> Iterator[TableRow]:
    for name, group in groups.items():
        for metric, statistics in log["runs"][name].items():
            if metric == "seeds":
                continue
            difference = statistics.get("difference", {})
            yield TableRow(
                log=log_name,
                method=str(name),
                metric=metric,
                mean=statistics["mean"],
                margin_over_users=statistics["margin_over_users"],
                margin_over_seeds=statistics["margin_over_seeds"],
                base=str(log["base"]) if difference else None,
                difference=difference.get("mean"),
                difference_margin_over_users=difference.get("margin_over_users"),
                difference_margin_over_seeds=difference.get("margin_over_seeds"),
                p_over_users=difference.get("p_over_users"),
                p_over_seeds=difference.get("p_over_seeds"),
                split=split,
                exclude_seen=exclude_seen,
                seeds=len(group),
                users=log["users"],
                held_out_users=log["users"],
                training_fraction=1.0,
                data=",".join(dict.fromkeys(run.data_location for run in group)),
                runs=",".join(str(run.directory) for run in group),
                protocol=log["protocol"],
                targets=log["targets"],
                held_out_targets=log["targets"],
            )
