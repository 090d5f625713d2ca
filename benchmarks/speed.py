"""Times training and beam search beside Hugging Face's T5, in one run.

python benchmarks/speed.py DATA
"""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness.process import configure_timed_process
lazy import jax
lazy import numpy as np
lazy from harness.machine import describe_machine, select_native_precisions
lazy from harness.models import BEAM, UntrainedModel, sample_training_examples
lazy from harness.timing import print_rates, time_interleaved
lazy from peers.hugging_face_t5 import PRECISIONS, T5Peer, open_t5_peer

import soda_jax
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.evaluation.held_out import HeldOutSet
lazy from soda_jax.runtime.mesh import Mesh

type Jobs = dict[str, tuple[float, Callable[[], object]]]
"""By name, the count of examples in one call, and the function to call."""
type Peers = dict[str, Callable[..., None]]


class Workload(NamedTuple):
    """How much work gives a stable timing on one kind of device."""

    round_count: int
    step_multiplier: int
    """Multiplies the training steps of a round."""
    max_search_users: int | None
    peer_search_batch_sizes: tuple[int, ...]


WORKLOADS = {"cpu": Workload(3, 1, 6000, (16, 64)), "gpu": Workload(5, 10, None, (256, 1024))}
PUBLISHED_PAIR_COUNT, ONE_PASS_PAIR_COUNT = 80, 200


def start_peers(stack: contextlib.ExitStack, model: UntrainedModel) -> Peers:
    peer = stack.enter_context(open_t5_peer(model.recipe, model.ids))
    peers: Peers = {
        f"peer, {precision}": partial(peer, precision)
        for precision in select_native_precisions(*PRECISIONS)
    }
    if jax.default_backend() == "cpu":
        tuned = stack.enter_context(open_t5_peer(model.recipe, model.ids, soda_jax.tune_allocator))
        for precision in select_native_precisions(*PRECISIONS[1:]):
            peers[f"our allocator on peer, {precision}"] = partial(tuned, precision)
    return peers


def compare_jobs(title: str, jobs: Jobs, round_count: int) -> None:
    seconds = time_interleaved({name: job for name, (_, job) in jobs.items()}, round_count)
    print_rates(title, {name: jobs[name][0] / float(np.median(seconds[name])) for name in jobs})


def compare_training(
    dataset: Dataset, models: dict[str, UntrainedModel], peers: Peers, workload: Workload
) -> None:
    tiger, multiplier = models["tiger"], workload.step_multiplier
    histories, targets = sample_training_examples(
        dataset, tiger.recipe.generator.max_history, tiger.batch_size
    )
    arguments = T5Peer.run_steps, histories, targets, multiplier
    jobs: Jobs = {
        name: (multiplier * len(targets), partial(peer, *arguments)) for name, peer in peers.items()
    }
    for name, model, step_count in (
        ("tiger.gin", tiger, 8 * multiplier),
        ("tiger.gin with adamw.gin", models["adamw"], 8 * multiplier),
        ("one-pass SODA-T (a different model)", models["one_pass_soda"], 40 * multiplier),
    ):
        jobs[name] = step_count * model.targets_per_step, model.create_training_job(step_count)
    compare_jobs("Training, targets/s", jobs, workload.round_count)


def compare_search(
    dataset: Dataset, models: dict[str, UntrainedModel], peers: Peers, workload: Workload
) -> None:
    histories = HeldOutSet.from_dataset(dataset, "valid", workload.max_search_users).histories
    jobs: Jobs = {}
    for name, peer in peers.items():
        for batch in (histories[:size] for size in workload.peer_search_batch_sizes):
            job = partial(peer, T5Peer.generate_ids, batch, BEAM)
            jobs[f"{name}, batch {len(batch)}"] = len(batch), job
    for name, key in (("tiger.gin", "tiger"), ("one-pass (a different model)", "one_pass_soda")):
        jobs[name] = len(histories), partial(models[key].create_searcher().search, histories, BEAM)
    compare_jobs(f"Beam {BEAM}, users/s", jobs, workload.round_count)


def print_soda_overhead(
    layout: str, base: UntrainedModel, soda: UntrainedModel, step_count: int, pair_count: int
) -> None:
    jobs = {
        "base": base.create_training_job(step_count),
        "soda": soda.create_training_job(step_count),
    }
    seconds = time_interleaved(jobs, pair_count)
    overheads = seconds["soda"] / seconds["base"] - 1
    bootstrap = np.median(np.random.default_rng(0).choice(overheads, (2000, pair_count)), axis=1)
    low, high = np.quantile(bootstrap, (0.025, 0.975))
    interval = f"95% interval {low:+.1%} to {high:+.1%}"
    print(f"  {layout:<52} {np.median(overheads):+.1%} ({interval})", flush=True)


def run_benchmark(data: Path) -> None:
    dataset, workload = Dataset.load(data), WORKLOADS[jax.default_backend()]
    print(describe_machine())
    create_model = partial(UntrainedModel, dataset, Mesh.create({"data": 1}))
    models = {
        "tiger": create_model("tiger.gin"),
        "adamw": create_model("tiger.gin", "adamw.gin"),
        "soda": create_model("soda_tiger.gin"),
        "one_pass_tiger": create_model("tiger.gin", "one_pass.gin"),
        "one_pass_soda": create_model("soda_tiger.gin", "one_pass.gin"),
    }
    with contextlib.ExitStack() as stack:
        peers = start_peers(stack, models["tiger"])
        compare_training(dataset, models, peers, workload)
        compare_search(dataset, models, peers, workload)

    print("\nWhat SODA adds to a recommender step, median of paired steps")
    for layout, prefix, pair_count in (
        ("published layout", "", PUBLISHED_PAIR_COUNT),
        ("one-pass layout", "one_pass_", ONE_PASS_PAIR_COUNT),
    ):
        base, soda = models[f"{prefix}tiger"], models[f"{prefix}soda"]
        print_soda_overhead(layout, base, soda, workload.step_multiplier, pair_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    with configure_timed_process():
        run_benchmark(arguments.data)


if __name__ == "__main__":
    main()
