"""Times filtered searches against unfiltered ones, and checks that they return k matches.

python benchmarks/filters.py RUN [--added COUNT]

RUN is a run on given vectors, such as the million-item one of scale.py. A temporary copy gets a
uniformly random attribute `percentile`, so `percentile<P` keeps P percent of the items.
"""

import argparse
import dataclasses
import functools
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness.machine import describe_machine
from harness.markdown import format_row, format_table
from harness.process import configure_process
from harness.timing import time_interleaved

import soda_jax
from soda_jax.retrieval.buckets import SERVING_BATCH_SIZES
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.event_log import load_event_log, save_event_log
from soda_jax.runs.item_tables import load_item_tables

PERCENTS, K, STEPS_PER_PERCENT = (50, 10, 1, 0.1), 10, 10
ROUNDS_BY_BATCH_SIZE = {1024: 3, 16: 30, 1: 100}


def copy_with_percentiles(run: Path, copy: Path, added_count: int) -> np.ndarray:
    """Return the percentile of every item of `copy`, the added ones last."""
    directory, rng = RunDirectory.from_location(run), np.random.default_rng(0)
    log = load_event_log(directory)
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "log"))
    trained_count = len(log.item_ids)
    steps = rng.permutation(trained_count + added_count) % (100 * STEPS_PER_PERCENT)
    values = list(map(str, (steps / STEPS_PER_PERCENT).tolist()))
    attributes = {"percentile": values[:trained_count]}
    save_event_log(RunDirectory(copy), dataclasses.replace(log, attributes=attributes))
    if added_count:
        vectors = load_item_tables(directory).vectors
        assert vectors is not None
        item_ids = [f"added {index}" for index in range(added_count)]
        items = {"id": item_ids, "percentile": values[trained_count:]}
        soda_jax.add_items(copy, items, rng.normal(size=(added_count, len(vectors.whitening.mean))))
    return steps / STEPS_PER_PERCENT


def check_results(recommender: soda_jax.Recommender, matches: list[str], condition: str) -> None:
    """Also check users who have seen all but K, or all but 3, of the matches."""
    histories = [[item] for item in recommender.item_ids[:16]] + [matches[K:], matches[3:]]
    results = recommender.recommend(histories, K, exclude_seen=True, filter=[condition])
    for history, result in zip(histories, results, strict=True):
        eligible = set(matches) - set(history)
        assert len(set(result.items) & eligible) == len(result.items) == min(K, len(eligible))


def iterate_equivalent_conditions(percent: float) -> Iterator[str]:
    """Each keeps the same items, but is new to the cache of compiled filters."""
    return (f"percentile<{percent}{'0' * index}" for index in itertools.count(1))


def measure_filters(recommender: soda_jax.Recommender, batch_size: int) -> dict[str, float]:
    """Return the median milliseconds of each kind of request, all for the same histories."""
    items = np.random.default_rng(0).integers(len(recommender.item_ids), size=(batch_size, 10))
    histories = [[recommender.item_ids[item] for item in row] for row in items]
    recommend = functools.partial(recommender.recommend, histories, K, exclude_seen=True)
    jobs = {"unfiltered": recommend}
    for percent in PERCENTS:
        conditions = iterate_equivalent_conditions(float(percent))
        jobs[f"repeated {percent}"] = functools.partial(recommend, filter=[f"percentile<{percent}"])
        jobs[f"first {percent}"] = lambda texts=conditions: recommend(filter=[next(texts)])
    seconds = time_interleaved(jobs, ROUNDS_BY_BATCH_SIZE[batch_size])
    return {name: 1000 * float(np.median(durations)) for name, durations in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--added", type=int, default=0, help="Items to add first.")
    arguments = parser.parse_args()
    with configure_process(), tempfile.TemporaryDirectory() as directory:
        percentiles = copy_with_percentiles(arguments.run, Path(directory, "run"), arguments.added)
        recommender = soda_jax.Recommender(Path(directory, "run"))
        recommender.preload()
        print(f"{len(percentiles):,} items; {describe_machine()}\n")
        print(format_table(["Histories", "Unfiltered", "Use", *(f"{x}%" for x in PERCENTS)]))
        for batch_size in ROUNDS_BY_BATCH_SIZE:
            if batch_size == SERVING_BATCH_SIZES[-1]:  # From here on, the shapes are a server's.
                recommender.warm_up()
            times = measure_filters(recommender, batch_size)
            for use in ("repeated", "first"):
                ratios = (times[f"{use} {percent}"] / times["unfiltered"] for percent in PERCENTS)
                cells = f"{batch_size:,}", f"{times['unfiltered']:,.1f} ms", use
                print(format_row([*cells, *(f"{ratio:.2f}x" for ratio in ratios)]), flush=True)
        for percent in PERCENTS:
            matches = [recommender.item_ids[item] for item in np.flatnonzero(percentiles < percent)]
            check_results(recommender, matches, f"percentile<{percent}")
        print(f"\nEvery filter returned {K} unseen matches, or all if there were fewer.")


if __name__ == "__main__":
    main()
