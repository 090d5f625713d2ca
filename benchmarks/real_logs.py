"""Scores the default recipe and the baselines on logs with times, and updates their tables.

`--data` holds retail/online_retail.parquet, {sessions,games,movielens_1m}/interactions.parquet, and
beauty/ with interactions.parquet and Beauty.sentence-t5-base.npy. Run it again to
resume. The tables show the seeds that have finished.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.process import configure_process
lazy import numpy as np
lazy from harness.markdown import format_mean, format_table, replace_blocks
lazy from harness.tasks import load_or_compute, run_tasks

import soda_jax
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.data.protocols import split_dataset
lazy from soda_jax.evaluation.baselines.tuning import rank_with_baselines
lazy from soda_jax.evaluation.held_out import HeldOutSet
lazy from soda_jax.evaluation.statistics import estimate_mean
lazy from soda_jax.io.locks import acquire_lock

TIMED_LOGS = "retail", "sessions", "games", "movielens_1m", "beauty"
NEXT_ORDER = "retail-before-november"
CUTOFF_DATE = "2011-11-01"
_RETAIL_FILE = "retail/online_retail.parquet"


def prepare_log(name: str, source: Path) -> Dataset:
    """Use no flags, except for the date before which the next order is predicted."""
    if name.startswith("retail"):
        condition = f"InvoiceDate < '{CUTOFF_DATE}'" if name == NEXT_ORDER else None
        return soda_jax.prepare(source / _RETAIL_FILE, where=condition)
    if not name.startswith("beauty"):
        return soda_jax.prepare(source / name / "interactions.parquet")
    directory = source / "beauty"
    vectors = np.load(directory / "Beauty.sentence-t5-base.npy")
    rows = sorted(range(len(vectors)), key=str)
    return soda_jax.prepare(directory / "interactions.parquet", {"id": rows}, vectors[rows])


def score_next_orders(run: Path, source: Path) -> dict[str, Any]:
    """Score the served model on each known customer's first order from `CUTOFF_DATE` on."""
    boundaries = np.array([CUTOFF_DATE, "2100-01-01"], "M8[us]").astype(np.int64).tolist()
    dataset = split_dataset(prepare_log("retail", source), "time", tuple(boundaries))
    orders = HeldOutSet.from_dataset(dataset, "valid")
    orders = orders.select_targets(np.unique(orders.users, return_index=True)[1])
    purchases = dataset.training[orders.users].drop_negative_feedback()
    orders = orders.select_targets(np.flatnonzero(purchases.lengths))
    item_ids, recommender = list(dataset.item_ids), soda_jax.Recommender(run)
    item_indices = {item_id: index for index, item_id in enumerate(item_ids)}
    histories = dataset.training[orders.users]
    item_lists = [[item_ids[item] for item in items] for items in histories.to_lists()]
    times = np.split(histories.get_column("time").view("M8[us]"), np.cumsum(histories.lengths)[:-1])
    requests = {
        "Default, with times": list(
            map(soda_jax.History, item_lists, map(list, times), strict=True)
        ),
        "Default, without times": item_lists,
    }
    rankings = {
        name: [list(map(item_indices.get, row.items)) for row in recommender.recommend(request)]
        for name, request in requests.items()
    }
    # These are tuned on the orders that score them, which favours them.
    baselines = rank_with_baselines(dataset, "valid", histories)
    rankings |= {name: results[False].rankings for name, results in baselines.items()}
    return {name: orders.score_users(np.array(x))["precision@10"] for name, x in rankings.items()}


def score_run(source: Path, out: Path, name: str, seed: int) -> dict[str, Any]:
    data, run = out / f"{name}-data", out / f"{name}-{seed}"

    def train_and_score() -> dict[str, Any]:
        with acquire_lock(data.with_suffix(".lock")):
            if not data.exists():
                prepare_log(name, source).save(data)
        soda_jax.train(data, run, soda_jax.load_recipe(SEED=seed), refit=name == NEXT_ORDER)
        if name == NEXT_ORDER:
            return score_next_orders(run, source)
        return soda_jax.evaluate(soda_jax.Recommender(run))

    return load_or_compute(out / "scores" / f"{name}-{seed}.json", train_and_score)


def read_scores(out: Path, name: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(out.glob(f"scores/{name}-?.json"))]


def _format_seeds(values: list[float]) -> str:
    return ", ".join(f"{value:.4f}" for value in values)


def _iterate_log_rows(out: Path, metric: str) -> Iterator[list[str]]:
    """Score all rankers with the setting of `exclude_seen` that the default's validation chose."""
    for name in TIMED_LOGS:
        if not (runs := read_scores(out, name)):
            continue
        first = runs[0]

        def select(values: dict[str, Any], first: dict[str, Any] = first) -> Any:
            return (values["exclude_seen"] if first["exclude_seen_by_default"] else values)[metric]

        means = {baseline: select(first[baseline]) for baseline in first["paired_tests"]}
        tests = [select(test) for run in runs for test in run["paired_tests"].values()]
        closest = min(tests, key=lambda test: test["difference"])
        yield [
            name,
            f"{first['targets']:,} of {first['users']:,}",
            "Excluded" if first["exclude_seen_by_default"] else "Ranked",
            f"**{_format_seeds([select(run) for run in runs])}**",
            *(f"{mean:.4f}" for mean in means.values()),
            format_mean(closest["difference"], closest["margin"], signed=True),
            f"{max(test['p'] for test in tests):.1g}",
        ]


def format_tables(out: Path) -> dict[str, str]:
    baselines = read_scores(out, TIMED_LOGS[0])[0]["paired_tests"]
    headings = "Log", "Targets of users", "Seen items", "Default, by seed"
    headings += (*(f"`{name}`" for name in baselines), "Smallest lead", "Largest p")
    tables = {
        f"real-logs-{metric[:-3]}": format_table(headings, _iterate_log_rows(out, metric))
        for metric in ("ndcg@10", "recall@10")
    }
    runs, rows = read_scores(out, NEXT_ORDER), []
    for name in runs[0]:
        values = np.array([run[name] for run in (runs if "Default" in name else runs[:1])])
        mean, margin, _ = estimate_mean(values.mean(axis=0) - runs[0]["buy_again"])
        lead = format_mean(mean, margin, signed=True) if name != "buy_again" else ""
        rows.append([name, _format_seeds(values.mean(axis=1)), lead])
    headings = f"{values.shape[1]:,} customers", "Precision@10, by seed", "Minus `buy_again`"
    tables["real-logs-next-order"] = format_table(headings, rows)
    return tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out", "page"):
        parser.add_argument(f"--{name}", type=Path, required=name != "page")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with configure_process():
        run_tasks(
            functools.partial(score_run, arguments.data, arguments.out, name, seed)
            for seed in range(arguments.seeds)
            for name in (NEXT_ORDER, *TIMED_LOGS)
        )
        if arguments.page:
            replace_blocks(arguments.page, format_tables(arguments.out))


if __name__ == "__main__":
    main()
