"""Tests of the scheduler that trains trials in lockstep."""

import contextlib
import os
import signal
from unittest import mock

import pytest
from builders import assert_same_metrics

from soda_jax import train
from soda_jax.errors import Terminated
from soda_jax.runs.directory import RunDirectory
from soda_jax.training import trials
from soda_jax.training.trials import TrialScheduler, get_current_trial, wait_for_lock


@pytest.fixture
def steps(monkeypatch):
    """Replace the devices. Return the list of the groups of jobs that ran together."""
    groups = []

    def run_jobs(_, signature, jobs):
        groups.append(jobs)
        return [None] * len(jobs)

    monkeypatch.setattr(TrialScheduler, "_run_jobs", run_jobs)
    monkeypatch.setattr(trials, "get_signature", lambda job: None)
    monkeypatch.setattr(trials, "_get_max_trial_count", lambda *_: 3)
    return groups


def run_epochs(name, *positions):
    for stage, epoch in positions:
        get_current_trial().run_job(f"{name}{stage}{epoch}", (stage, epoch, 0))


def test_run_trials_regroups_resumed_and_stopped_trials(steps):
    positions = {
        "a": [(1, 1), (1, 2), (2, 0)],
        "b": [(1, 0), (1, 1), (2, 0)],
        "finished": [],
        "c": [(0, 0), (1, 0), (1, 1), (1, 2), (2, 0)],
        "d": [(1, 0)],
    }
    TrialScheduler(0).run_trials(
        (name, lambda name=name: run_epochs(name, *positions[name])) for name in positions
    )
    expected = ["c00", "b10 c10", "a11 b11 c11", "a12 c12", "a20 b20 c20", "d10"]
    assert [" ".join(group) for group in steps] == expected


def test_wait_for_lock_runs_the_holder_first(steps, tmp_path):
    cache = set()

    def train_trial(name, seed):
        with wait_for_lock(tmp_path / seed):
            if seed not in cache:
                run_epochs(name, (1, 5))
                cache.add(seed)
        run_epochs(name, (1, 0))

    seeds = {"a": "0", "b": "1", "c": "1"}
    TrialScheduler(0).run_trials((x, lambda x=x: train_trial(x, seeds[x])) for x in seeds)
    assert steps == [["a15"], ["b15"], ["a10", "b10", "c10"]]


@pytest.mark.usefixtures("steps")
def test_run_trials_unwinds_the_others_after_an_interrupt():
    unwound = []

    def train_trial(name):
        with contextlib.ExitStack() as stack:
            stack.callback(unwound.append, name)
            run_epochs(name, (1, 0))
            if name == "b":
                raise KeyboardInterrupt
            run_epochs(name, (1, 1))

    with pytest.raises(KeyboardInterrupt):
        TrialScheduler(0).run_trials((x, lambda x=x: train_trial(x)) for x in "abcd")
    assert unwound == ["b", "a", "c"]


def test_trials_save_on_sigterm_and_resume_singly_if_stacking_fails(
    shop_data, tiny_recipe, trained_run, tmp_path, monkeypatch, caplog
):
    def terminate_in_third_epoch(line):
        if (line["phase"], line["epoch"]) == ("recommender", 2):
            os.kill(os.getpid(), signal.SIGTERM)

    def train_trials(callback=None):
        TrialScheduler(0).run_trials(
            (x, lambda x=x: train(shop_data, tmp_path / x, tiny_recipe, metrics_callback=callback))
            for x in "ab"
        )

    with pytest.raises(Terminated):
        train_trials(terminate_in_third_epoch)
    for name in "ab":
        assert any((tmp_path / name).glob("checkpoints/[1-9]"))
        assert not RunDirectory(tmp_path / name).is_finished()
    monkeypatch.setattr(trials, "is_duplicate", lambda *_: False)
    monkeypatch.setattr(trials, "run_stack", mock.Mock(side_effect=NotImplementedError("no rule")))
    train_trials()
    assert "stacking failed: no rule" in caplog.text
    for name in "ab":
        assert_same_metrics(tmp_path / name, trained_run)
