"""Runs an epoch's steps on the devices, many in each compiled call."""

import collections
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from soda_jax.data.batches import Batch
from soda_jax.data.epoch_plan import EpochPlan
from soda_jax.errors import require
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.runtime.allocator import HeapMonitor
from soda_jax.runtime.cluster import all_reduce_max
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh
from soda_jax.training.checkpoint_policy import CheckpointPolicy
from soda_jax.training.steps import Objective, StepMetrics, TrainState

STEPS_PER_CALL = 32
# SIGTERM waits for the current call, and a spot machine has 30 s to save.
_MAX_CALL_SECONDS = 10.0

type Step = Callable[..., tuple[TrainState[Any], StepMetrics]]


class StepInputs(NamedTuple):
    """The arguments of a step that are constant during an epoch."""

    frozen: Weights[Any] | None
    """The other model."""
    catalogue: Catalogue
    objective: Objective


class CallSizer:
    """Shortens the calls of steps that are too slow to run `STEPS_PER_CALL` of them at once."""

    def __init__(self) -> None:
        # The lower of two, since a call may include compilation.
        self._step_seconds = collections.deque([1e-9], maxlen=2)

    def record_call(self, step_count: int, seconds: float) -> None:
        self._step_seconds.append(seconds / step_count)

    def get_step_limit(self, checkpoint_interval_seconds: float) -> int:
        limit = min(checkpoint_interval_seconds, _MAX_CALL_SECONDS) / min(self._step_seconds)
        return -all_reduce_max(-int(np.clip(limit, 1, STEPS_PER_CALL)))[0]


class EpochJob(NamedTuple):
    """The steps of `plan` from `first_step` on. They end early if `policy` asks to save."""

    step: Step
    state: TrainState[Any]
    """It is donated."""
    inputs: StepInputs
    plan: EpochPlan
    mesh: Mesh
    policy: CheckpointPolicy
    sizer: CallSizer
    first_step: int = 0
    advance_progress_bar: Callable[[int], None] = lambda step_count: None


class EpochResult(NamedTuple):
    state: TrainState[Any]
    step_count: int
    sums: dict[str, Any]
    """`examples`, `seconds`, and each metric's sum over the examples."""


def require_finite(is_finite: bool, model_name: str) -> None:
    require(
        is_finite,
        f"The {model_name} diverged: its loss or weights are not finite; lower its learning rate "
        "or loss weights, and train into a new directory.",
    )


@functools.cache
def jit_step(step: Step) -> Any:
    """Trace `step` once for all of its uses: its shapes, its loop, and every stack of trials."""
    return jax.jit(step)


def loop_over_steps(
    step: Step,
    state: TrainState[Any],
    inputs: StepInputs,
    step_count: Int[Array, ""],
    batches: Batch,
) -> tuple[TrainState[Any], StepMetrics]:
    """Run the first `step_count` batches of axis 1, and sum the metrics over their examples."""

    def add_step(index: Int[Array, ""], carry: tuple[Any, StepMetrics]) -> tuple[Any, StepMetrics]:
        state, metrics = jit_step(step)(carry[0], *inputs, select_step(batches, index))
        weight = metrics.pop("examples")
        sums = {name: jnp.float32(mean) * weight for name, mean in metrics.items()}
        return state, optax.tree.add(carry[1], sums | {"examples": weight})

    _, shapes = jit_step(step).eval_shape(state, *inputs, select_step(batches, 0))
    zeros = {name: jnp.zeros((), int if name == "examples" else float) for name in shapes}
    return jax.lax.fori_loop(0, step_count, add_step, (state, zeros))


def select_step(batches: Batch, index: Int[Array, ""] | int) -> Batch:
    return jax.tree.map(lambda x: x[:, index], batches)


def jit_loop(mesh: Mesh) -> Any:
    return jit_with_sharding(loop_over_steps, mesh, static=1, donate_first=True)


def build_local_batches(job: EpochJob, mesh: Mesh, first_step: int) -> Batch:
    select_rows = functools.partial(
        mesh.select_local_rows, fill_value=-1, row_multiple=job.inputs.objective.microbatches
    )
    return job.plan.build_steps(first_step, STEPS_PER_CALL, select_rows)


def run_calls(
    jobs: Sequence[EpochJob],
    state: TrainState[Any],
    call_steps: Callable[[TrainState[Any], np.int32, Batch], tuple[TrainState[Any], StepMetrics]],
    build_batches: Callable[[int], Batch],
) -> EpochResult:
    """Advance `jobs`, which are at the same step, together. Metrics leave the device at the end."""
    first, heap, call_sums, seconds = jobs[0], HeapMonitor(), [], 0.0
    step, last_step = first.first_step, first.plan.step_count
    with ThreadPoolExecutor(1) as prefetcher:
        next_batches = prefetcher.submit(build_batches, step)
        while step < last_step:
            start_time, batches = time.perf_counter(), next_batches.result()
            limit = first.sizer.get_step_limit(first.policy.interval_seconds)
            step += (step_count := min(limit, last_step - step))
            if step < last_step:
                next_batches = prefetcher.submit(build_batches, step)
            state, sums = call_steps(state, np.int32(step_count), batches)
            call_sums.append(jax.block_until_ready(sums))
            heap.check_heap()
            first.sizer.record_call(step_count, duration := time.perf_counter() - start_time)
            seconds += duration
            for job in jobs:
                job.policy.add_time(duration / len(jobs))
                job.advance_progress_bar(step_count)
            # Not `any`: a policy learns whether to stop when it is asked.
            if step < last_step and sum(job.policy.should_save() for job in jobs):
                break
    totals = jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *jax.device_get(call_sums))
    return EpochResult(state, step - first.first_step, totals | {"seconds": seconds})


def run_job(job: EpochJob, duplicates: Sequence[EpochJob] = ()) -> EpochResult:
    """Run `job` alone. `duplicates` would give the same result, and can also ask to save."""
    mesh, inputs = job.mesh, job.mesh.shard_arrays(job.inputs)

    def call_steps(state: TrainState[Any], step_count: np.int32, batches: Batch) -> Any:
        return jit_loop(mesh)(
            job.step, state, inputs, step_count, mesh.assemble_global_batch(batches)
        )

    build_batches = functools.partial(build_local_batches, job, mesh)
    return run_calls([job, *duplicates], job.state, call_steps, build_batches)


def compute_epoch_metrics(sums: dict[str, float]) -> dict[str, float]:
    totals = {"examples": int(sums["examples"]), "seconds": sums["seconds"]}
    means = {name: sums[name] / sums["examples"] for name in sums if name not in totals}
    return totals | means
