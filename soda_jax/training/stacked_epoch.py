"""Runs the same epoch of several trials as one program, with `vmap` over a trial axis."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from soda_jax.data.batches import Batch
from soda_jax.models.catalogue import Catalogue
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import TRIAL_AXIS, Mesh
from soda_jax.training.epoch import (
    EpochJob,
    EpochResult,
    Step,
    StepInputs,
    build_local_batches,
    loop_over_steps,
    run_calls,
)
from soda_jax.training.steps import TrainState


def get_signature(job: EpochJob) -> Hashable:
    """Jobs with equal signatures differ only in traced values."""
    leaves, structure = jax.tree.flatten((job.state, job.inputs, job.plan.build_steps(0, 1)))
    types = tuple((np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    return job.step, job.mesh, job.plan.step_count, structure, types


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(x is y or np.array_equal(x, y) for x, y in pairs)


def is_duplicate(job: EpochJob, other: EpochJob) -> bool:
    """Return whether two jobs of one signature have the same result."""
    return (
        _are_equal(job.inputs.objective, other.inputs.objective)
        and job.plan.has_same_batches(other.plan)
        and _are_equal((job.state, job.inputs), (other.state, other.inputs))
    )


def _map_trials(function: Callable[..., Any], mesh: Mesh, in_axes: Any = 0) -> Callable[..., Any]:
    """Vectorize `function`. Each trial's outputs are sharded by the rules of a single run."""

    def call_and_constrain(*arguments: Any) -> Any:
        outputs = function(*arguments)
        return jax.lax.with_sharding_constraint(outputs, mesh.get_shardings(outputs))

    return jax.vmap(call_and_constrain, in_axes, spmd_axis_name=TRIAL_AXIS)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeat_trial[Tree](mesh: Mesh, trial_count: int, tree: Tree) -> Tree:
    stack = jax.tree.map(lambda x: jnp.broadcast_to(x, (trial_count, *x.shape)), tree)
    return _map_trials(lambda trial: trial, mesh)(stack)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _set_trial[Tree](mesh: Mesh, stack: Tree, index: Int[Array, ""], tree: Tree) -> Tree:
    stack = jax.tree.map(lambda rows, row: rows.at[index].set(row), stack, tree)
    return _map_trials(lambda trial: trial, mesh)(stack)


@jax.jit
def _get_trial[Tree](stack: Tree, index: Int[Array, ""]) -> Tree:
    return jax.tree.map(lambda rows: rows[index], stack)


def _stack_trees[Tree](trees: Sequence[Tree], size: int, mesh: Mesh) -> Tree:
    """Pad with the first. One program with all trees as arguments would take long to compile."""
    if not jax.tree.leaves(trees):
        return trees[0]
    stack = _repeat_trial(mesh, size, mesh.shard_arrays(trees[0]))
    for index, tree in enumerate(trees[1:], 1):
        stack = _set_trial(mesh, stack, index, mesh.shard_arrays(tree))
    return stack


@functools.cache
def _jit_stacked_loop(mesh: Mesh, input_axes: StepInputs, batch_axis: int | None) -> Any:
    def loop_over_stacked_steps(
        step: Step, state: TrainState[Any], inputs: StepInputs, step_count: Array, batches: Batch
    ) -> Any:
        in_axes = 0, input_axes, None, batch_axis
        loop = _map_trials(functools.partial(loop_over_steps, step), mesh, in_axes)
        return loop(state, inputs, step_count, batches)

    return jit_with_sharding(
        loop_over_stacked_steps, mesh, static=1, donate_first=True, constrain_outputs=False
    )


def run_stack(
    jobs: Sequence[EpochJob], size: int, duplicates: Sequence[EpochJob] = ()
) -> list[EpochResult]:
    """Run `jobs` of one signature and step in a stack padded to `size`. No state is donated.

    A table, a frozen model or a batch that is equal in all trials is stored once, and what depends
    only on those is computed once.
    """
    first = jobs[0]
    mesh = first.mesh.split_trials(size)

    def stack_on_host(trees: Sequence[Any], axis: int) -> Any:
        padded = [*trees, *[trees[0]] * (size - len(trees))]
        return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *padded)

    def share_or_stack(trees: Sequence[Any]) -> tuple[Any, int | None]:
        if all(_are_equal(trees[0], tree) for tree in trees[1:]):
            return mesh.shard_arrays(trees[0]), None
        return _stack_trees(trees, size, mesh), 0

    frozen, frozen_axis = share_or_stack([job.inputs.frozen for job in jobs])
    fields = zip(*(job.inputs.catalogue for job in jobs), strict=True)
    tables, table_axes = zip(*map(share_or_stack, fields), strict=True)
    objective = stack_on_host([job.inputs.objective for job in jobs], 0)
    inputs = StepInputs(frozen, Catalogue(*tables), objective)
    input_axes: Any = StepInputs._make([frozen_axis, Catalogue(*table_axes), 0])
    sources = [next(x for x in jobs if x.plan.has_same_batches(job.plan)) for job in jobs]
    distinct_sources = {id(source): source for source in sources}
    batch_axis = 1 if len(distinct_sources) > 1 else None

    def build_batches(step: int) -> Batch:
        batches = {key: build_local_batches(x, mesh, step) for key, x in distinct_sources.items()}
        if batch_axis is None:
            return batches[id(first)]
        return stack_on_host([batches[id(source)] for source in sources], batch_axis)

    def call_steps(state: TrainState[Any], step_count: np.int32, batches: Batch) -> Any:
        jitted = _jit_stacked_loop(mesh, input_axes, batch_axis)
        return jitted(first.step, state, inputs, step_count, batches)

    state = _stack_trees([job.state for job in jobs], size, mesh)
    state, step_count, sums = run_calls([*jobs, *duplicates], state, call_steps, build_batches)
    return [
        EpochResult(
            first.mesh.shard_arrays(_get_trial(state, index)),
            step_count,
            {name: np.broadcast_to(totals, size)[index] for name, totals in sums.items()},
        )
        for index in range(len(jobs))
    ]
