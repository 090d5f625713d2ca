"""Times tokenizer and SASRec epochs beside cornac's, at equal sizes, in one run.

python benchmarks/epochs.py DATA
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness.process import configure_timed_process
from harness.subprocesses import RemoteCall, open_subprocess
lazy import numpy as np
lazy from harness.machine import describe_machine, select_native_precisions
lazy from harness.timing import print_rates
lazy from peers import cornac_stages

import soda_jax
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.data.sequences import Sequences

type EpochTimer = Callable[..., list[float]]

ROUND_COUNT = 2
PRECISIONS = "float32", "bfloat16"
# The peer's SASRec epoch is timed on this fraction of the users, and scaled by the target count.
PEER_USER_FRACTION = 0.1
# The gin file, the vector dimension, the encoder's layers and the peer's epoch count.
TOKENIZERS = (
    ("tiger.gin", 768, (512, 256, 128, 32), 10),
    ("tiger.gin", 64, (512, 256, 128, 32), 10),
    ("letter.gin", 768, (2048, 1024, 512, 256, 128, 64, 32), 2),
    ("letter.gin", 64, (512, 256, 128, 64, 32), 2),
)


class _StopTraining(Exception):
    pass


def time_epochs(
    data: Path, cache_directory: Path, gin_file: str, epoch_count: int, **settings: Any
) -> list[float]:
    """Time the intervals between metrics lines, which include clustering, restarts and logging."""
    end_times: list[float] = []

    def record_end_time(_: object) -> None:
        end_times.append(time.perf_counter())
        if len(end_times) > epoch_count:
            raise _StopTraining

    recipe = soda_jax.load_recipe(gin_file, **settings)
    with tempfile.TemporaryDirectory() as run, contextlib.suppress(_StopTraining):
        soda_jax.train(
            data,
            run,
            recipe,
            refit=False,
            cache_directory=cache_directory,
            metrics_callback=record_end_time,
        )
    return np.diff(end_times).tolist()


def compare_epochs(title: str, example_count: int, ours: EpochTimer, peer: EpochTimer) -> None:
    """Print the rates of the fastest round. `peer` takes a precision."""
    jobs: dict[str, EpochTimer] = {
        f"peer, {precision}": partial(peer, precision)
        for precision in select_native_precisions(*PRECISIONS)
    }
    jobs["ours"] = ours
    rounds = [{name: np.mean(job()) for name, job in jobs.items()} for _ in range(ROUND_COUNT)]
    fastest = {name: float(min(seconds[name] for seconds in rounds)) for name in jobs}
    print_rates(title, {name: example_count / seconds for name, seconds in fastest.items()})


def compare_tokenizers(dataset: Dataset, time_ours: EpochTimer, call_peer: RemoteCall) -> None:
    item_count, rng = len(dataset.item_ids), np.random.default_rng(0)
    for gin_file, dim, layers, epoch_count in TOKENIZERS:
        vectors = rng.normal(0, dim**-0.5, (item_count, dim)).astype(np.float32)
        settings = {"VectorConfig.dim": dim, "RqVaeConfig.layers": layers}
        time_peer = cornac_stages.time_rq_vae
        if gin_file == "letter.gin":
            settings["Collaborative.epochs"], time_peer = 1, cornac_stages.time_letter
        compare_epochs(
            f"{gin_file}'s tokenizer, {dim} to {layers}, items/s",
            item_count,
            partial(time_ours, gin_file, max(epoch_count, 5), **settings),
            partial(call_peer, time_peer, vectors=vectors, layers=layers, epoch_count=epoch_count),
        )


def count_targets(log: Sequences) -> int:
    return int(np.sum((log.lengths - 1).clip(0)))  # A split by date can leave a user no events.


def compare_sasrec(dataset: Dataset, time_ours: EpochTimer, call_peer: RemoteCall) -> None:
    log, config = dataset.training, soda_jax.Recipe().collaborative
    sample = log[np.random.default_rng(0).random(len(log)) < PEER_USER_FRACTION]
    network = config.network

    def time_peer(precision: str) -> list[float]:
        (seconds,) = call_peer(
            cornac_stages.time_sasrec,
            precision,
            sample.to_lists(),
            len(dataset.item_ids),
            embedding_dim=network.width,
            num_heads=network.heads,
            num_blocks=network.layers,
            max_len=network.max_history,
            batch_size=config.batch_size,
        )
        return [seconds * count_targets(log) / count_targets(sample)]

    settings = {"SasRecConfig.mlp_dim": network.width, "Recipe.validation_users": 0}
    ours = partial(time_ours, "sasrec.gin", 1, **settings)
    compare_epochs("SASRec, targets/s", count_targets(log), ours, time_peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with configure_timed_process() as directory, open_subprocess() as call_peer:
        dataset, time_ours = Dataset.load(data), partial(time_epochs, data, directory / "stages")
        print(describe_machine())
        compare_tokenizers(dataset, time_ours, call_peer)
        compare_sasrec(dataset, time_ours, call_peer)


if __name__ == "__main__":
    main()
