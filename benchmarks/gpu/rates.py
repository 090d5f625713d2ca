"""Training and beam search rates at the published size, beside Hugging Face's T5."""

import contextlib
import importlib.util
import statistics
import traceback
from functools import partial

lazy import jax
lazy from harness.machine import select_native_precisions
lazy from harness.models import BEAM, UntrainedModel, sample_training_examples
lazy from harness.timing import time_interleaved
lazy from peers.hugging_face_t5 import Execution, T5Peer, open_t5_peer
lazy from speed import WORKLOADS, Jobs

from gpu.task import Context, Result
from soda_jax.errors import get_first_line
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.evaluation.held_out import HeldOutSet
lazy from soda_jax.runtime.mesh import Mesh

MUON_NAME, ADAMW_NAME = "tiger.gin", "tiger.gin with adamw.gin"
EAGER_PREFIX, COMPILED_PREFIX = "Eager peer", "Compiled peer"
_BFLOAT16_PRECISIONS = "bfloat16 autocast", "bfloat16"
# The fields of `Execution`. All have bfloat16 weights, which need fewer kernels than autocast.
_COMPILED_EXECUTIONS = {
    "CUDA graph": (None, True, "sdpa"),
    "torch.compile, reduce-overhead": ("reduce-overhead", False, "sdpa"),
    "torch.compile in a CUDA graph": ("default", True, "sdpa"),
    "torch.compile in a CUDA graph, without SDPA": ("default", True, "eager"),
}
# Steps in a round, before the workload's multiplier.
_STEP_COUNT, _PEER_STEP_COUNT = 32, 8


def _find_peer_obstacle(name: str) -> str | None:
    """Return why the peer `name` cannot run here, if that is known without starting it."""
    for package in ("torch", "transformers"):
        if not importlib.util.find_spec(package):
            return f"{package} is not installed"
    if name.startswith(COMPILED_PREFIX) and jax.default_backend() != "gpu":
        return "it requires a GPU"
    return None


def _compare_jobs(jobs: Jobs, peer_jobs: Jobs, round_count: int) -> Result:
    """Return the median rates of interleaved rounds. A peer that fails its warm-up has an error."""
    for _, job in jobs.values():
        job()
    errors = {}
    for name, (_, job) in peer_jobs.items():
        if obstacle := _find_peer_obstacle(name):
            errors[name] = obstacle
            continue
        print(f"Warming up: {name}")
        try:
            job()
        except Exception as error:
            traceback.print_exc()
            errors[name] = get_first_line(error)
    jobs = jobs | {name: job for name, job in peer_jobs.items() if name not in errors}
    seconds = time_interleaved({name: job for name, (_, job) in jobs.items()}, round_count)
    rates = {name: jobs[name][0] / statistics.median(seconds[name]) for name in jobs}
    return {"rates": rates, "errors": errors}


def _create_model(context: Context, dataset: Dataset, *add_ons: str) -> UntrainedModel:
    mesh = Mesh.create({"data": 1})
    return UntrainedModel(dataset, mesh, "tiger.gin", *add_ons, *context.add_ons)


def measure_training_rates(context: Context) -> Result:
    """Return targets per second."""
    dataset, workload = Dataset.load(context.data), WORKLOADS[jax.default_backend()]
    jobs: Jobs = {}
    step_count = _STEP_COUNT * workload.step_multiplier
    for name, add_ons in ((MUON_NAME, ()), (ADAMW_NAME, ("adamw.gin",))):
        model = _create_model(context, dataset, *add_ons)
        jobs[name] = step_count * model.targets_per_step, model.create_training_job(step_count)

    variants = {
        f"{EAGER_PREFIX}, {precision}": (precision, Execution())
        for precision in select_native_precisions(*_BFLOAT16_PRECISIONS)
    }
    for name, fields in _COMPILED_EXECUTIONS.items():
        variants[f"{COMPILED_PREFIX}, {name}"] = "bfloat16", Execution(*fields)
    max_history = model.recipe.generator.max_history
    histories, targets = sample_training_examples(dataset, max_history, model.batch_size)
    step_count = _PEER_STEP_COUNT * workload.step_multiplier
    with contextlib.ExitStack() as stack:
        peer_jobs: Jobs = {}
        for name, (precision, execution) in variants.items():
            # A failed capture leaves its CUDA context unusable, so no variants share a process.
            peer = stack.enter_context(open_t5_peer(model.recipe, model.ids, execution=execution))
            job = partial(peer, precision, T5Peer.run_steps, histories, targets, step_count)
            peer_jobs[name] = step_count * len(targets), job
        return _compare_jobs(jobs, peer_jobs, workload.round_count)


def measure_search_rates(context: Context) -> Result:
    """Return users per second, over the validation histories."""
    dataset, workload = Dataset.load(context.data), WORKLOADS[jax.default_backend()]
    model = _create_model(context, dataset)
    histories = HeldOutSet.from_dataset(dataset, "valid", workload.max_search_users).histories
    search = partial(model.create_searcher().search, histories, BEAM)
    with open_t5_peer(model.recipe, model.ids) as peer:
        peer_jobs: Jobs = {}
        for precision in select_native_precisions(*_BFLOAT16_PRECISIONS):
            for batch in (histories[:size] for size in workload.peer_search_batch_sizes):
                job = partial(peer, precision, T5Peer.generate_ids, batch, BEAM)
                peer_jobs[f"{EAGER_PREFIX}, {precision}, batch {len(batch)}"] = len(batch), job
        return _compare_jobs({MUON_NAME: (len(histories), search)}, peer_jobs, workload.round_count)
