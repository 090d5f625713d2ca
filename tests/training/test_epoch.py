"""Tests of the device-resident loop, alone and for a stack of trials."""

import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import builders
import jax
import numpy as np
import pytest
from builders import MAX_HISTORY, list_batches
from processes import start_process, wait_for_exit

from soda_jax.config.schedule import Phase
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.objectives.soda import Soda
from soda_jax.objectives.tiger import NextItem, Reconstruction
from soda_jax.optimizers.adamw import AdamW
from soda_jax.runtime.mesh import Mesh
from soda_jax.training import epoch
from soda_jax.training.checkpoint_policy import CheckpointPolicy
from soda_jax.training.epoch import CallSizer, EpochJob, StepInputs, run_job
from soda_jax.training.stacked_epoch import is_duplicate, run_stack
from soda_jax.training.steps import (
    Objective,
    create_train_state,
    reads_histories,
    run_recommender_step,
    run_tokenizer_step,
)

LOG = builders.create_random_log(60, 7)
TOKENIZER, MODEL = builders.create_tokenizer(), builders.create_model("one_pass")
CATALOGUE = builders.create_catalogue()


def create_job(step, state, frozen, losses, plan, axes=None, seed=0, learning_rate=1e-3, ids=None):
    mesh, optimizer = Mesh.create(axes), AdamW(learning_rate)
    objective = Objective.from_phase(Phase(losses, optimizer), 100, 0.1, seed=seed)
    catalogue = CATALOGUE if ids is None else CATALOGUE._replace(ids=ids)
    state, frozen, catalogue = mesh.shard_arrays(
        (create_train_state(state, optimizer), frozen, catalogue)
    )
    inputs, policy = StepInputs(frozen, catalogue, objective), CheckpointPolicy(threading.Event())
    return EpochJob(step, state, inputs, plan, mesh, policy, CallSizer())


def create_tokenizer_job(seed=0):
    plan = TrainingBatches(LOG, MAX_HISTORY, 2, False).plan_epoch(np.random.default_rng(0), False)
    return create_job(run_tokenizer_step, TOKENIZER, None, (Reconstruction(),), plan, seed=seed)


def test_run_job_makes_one_call_per_32_steps_and_one_transfer(monkeypatch):
    job, recorder = create_tokenizer_job(), mock.Mock()
    recorder.call_loop.side_effect, recorder.transfer.side_effect = (
        epoch.jit_loop(job.mesh),
        jax.device_get,
    )
    monkeypatch.setattr(epoch, "jit_loop", lambda mesh: recorder.call_loop)
    monkeypatch.setattr(jax, "device_get", recorder.transfer)
    assert run_job(job).step_count == job.plan.step_count > 64
    call_count = -(-job.plan.step_count // 32)
    assert [call[0] for call in recorder.mock_calls] == ["call_loop"] * call_count + ["transfer"]


def test_run_job_equals_a_loop_over_single_steps():
    job = create_tokenizer_job()
    state, step, loss_sum, example_count = create_tokenizer_job().state, jax.jit(job.step), 0, 0
    for batch in list_batches(job.plan):
        state, metrics = step(state, *job.inputs, batch)
        loss_sum += float(metrics["loss"]) * batch.target_mask.sum()
        example_count += batch.target_mask.sum()
    result = run_job(job)
    assert result.sums["examples"] == example_count == np.sum(LOG.lengths - 1)
    assert result.sums["loss"] == pytest.approx(loss_sum, rel=1e-5)
    assert measure_difference(result.state, state) < 1e-5


def test_run_job_returns_after_one_call_on_sigterm():
    sigterm = threading.Event()
    sigterm.set()
    job = create_tokenizer_job()._replace(policy=CheckpointPolicy(sigterm))
    assert run_job(job).step_count == 32
    assert job.policy.should_stop


def test_call_sizer_shortens_slow_calls_but_ignores_compilation():
    sizer = CallSizer()
    sizer.record_call(32, 100.0)
    assert sizer.get_step_limit(30) == 32
    sizer.record_call(32, 64.0)
    assert (sizer.get_step_limit(30), sizer.get_step_limit(0)) == (5, 1)


def test_is_duplicate_compares_values():
    job, other = create_tokenizer_job(), create_tokenizer_job()
    assert is_duplicate(job, other)
    assert not is_duplicate(job, create_tokenizer_job(seed=1))
    assert not is_duplicate(job, other._replace(state=run_job(create_tokenizer_job()).state))


class ItemReader(Reconstruction):
    def __call__(self, forward):
        return super().__call__(forward) + forward.batch.items.sum()


@pytest.mark.parametrize(
    ("term", "expected"), [(Reconstruction(), False), (Soda(), True), (ItemReader(), True)]
)
def test_reads_histories_detects_what_losses_read(term, expected):
    objective = Objective.from_phase(Phase((term,), AdamW()), 1)
    batch = builders.build_epoch(TrainingBatches(LOG, MAX_HISTORY, 40, True))[0]
    assert reads_histories(TOKENIZER, MODEL, CATALOGUE, objective, batch) == expected


def measure_difference(state, other):
    pairs = zip(jax.tree.leaves(state.weights), jax.tree.leaves(other.weights), strict=True)
    return max(float(np.abs(np.asarray(x) - np.asarray(y)).max()) for x, y in pairs)


def compare_stack_with_single_runs(axes=None):
    """Return each trial's largest weight difference, then that between two different trials."""
    batches = TrainingBatches(LOG, MAX_HISTORY, 60, True)

    def create_jobs(axes):
        for seed, tau, rate in (0, 1.0, 1e-3), (0, 1.0, 1e30), (1, 0.3, 3e-3):
            losses, ids = (NextItem(), Soda(1.0, tau=tau)), np.roll(CATALOGUE.ids, seed, axis=0)
            plan = batches.plan_epoch(np.random.default_rng(seed))
            arguments = losses, plan, axes, seed, rate, ids
            yield create_job(run_recommender_step, MODEL, TOKENIZER, *arguments)

    stacked = run_stack(list(create_jobs(axes)), 4)
    singles = list(map(run_job, create_jobs({"data": 1})))
    assert np.isnan(stacked.pop(1).sums["loss"]) and np.isnan(singles.pop(1).sums["loss"])
    for result, single in zip(stacked, singles, strict=True):
        assert result.sums["loss"] == pytest.approx(single.sums["loss"], rel=1e-5)
    pairs = *zip(stacked, singles, strict=True), singles
    return [measure_difference(first.state, second.state) for first, second in pairs]


def test_run_stack_equals_single_runs_beside_a_diverged_trial():
    *errors, difference_between_trials = compare_stack_with_single_runs()
    assert max(errors) < difference_between_trials / 100


@pytest.mark.parametrize(
    "axes", [{"data": 4}, pytest.param({"data": 2, "fsdp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_run_stack_on_four_devices_equals_single_runs(axes):
    script = (
        "from soda_jax.cli.startup import initialize_jax; initialize_jax(); import test_epoch;"
        f"print(test_epoch.compare_stack_with_single_runs({axes}))"
    )
    python_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with start_process(script=script, device_count=4, PYTHONPATH=python_path) as process:
        *errors, difference_between_trials = json.loads(wait_for_exit(process)[0])
    assert max(errors) < difference_between_trials / 100
