"""Tests of training under SIGKILL, write errors and concurrent writers."""

import json
import os
import re
import signal

import numpy as np
import pytest
from builders import assert_same_metrics, assert_same_models
from processes import GIN_FILES, MAIN_SCRIPT, build_train_arguments, start_process, wait_for_exit

from soda_jax import SodaError, load_recipe, train
from soda_jax.runs.directory import lock_run_directory

KILL_COUNT = int(os.environ.get("SODA_JAX_KILLS", 3))

# Saves every fifth step. After the step in KILL_POINT, sends itself SIGKILL during a save or
# between two saves.
SIGKILL_SCRIPT = f"""
import glob, json, os, signal, time
from soda_jax.training import loop
from soda_jax.training.checkpoint_policy import CheckpointPolicy
from soda_jax.training.epoch import run_job
from soda_jax.training.loop import TrainingLoop

kill_position, during_save, delay_seconds = json.loads(os.environ["KILL_POINT"])
os.environ["SODA_JAX_CHECKPOINT_SECONDS"] = "0"  # One step in each call.
run_epoch, loops = TrainingLoop.run_epoch, []

def record_loop(loop, *args, **kwargs):
    loops.append(loop)
    return run_epoch(loop, *args, **kwargs)

def get_step(policy):
    return loops[-1].progress.step + policy.unsaved_step_count

def count_step_and_kill(policy, seconds):
    progress, checkpointer = loops[-1].progress, loops[-1].checkpointer
    if [progress.stage, progress.epoch, get_step(policy)] >= kill_position:
        if not during_save:
            checkpointer.close()
        for _ in range(2000 * during_save):
            if glob.glob(f"{{checkpointer._directory.checkpoint_location}}/*tmp*"):
                break
            time.sleep(0.001)
        time.sleep(delay_seconds)
        os.kill(os.getpid(), signal.SIGKILL)
    policy.unsaved_step_count += 1

def should_save(policy, force=False):
    return force or get_step(policy) % 5 == 0

def run_and_reset_count(job):
    result = run_job(job)
    job.policy.unsaved_step_count = 0
    return result

CheckpointPolicy.unsaved_step_count = 0
TrainingLoop.run_epoch, loop.run_job = record_loop, run_and_reset_count
CheckpointPolicy.add_time, CheckpointPolicy.should_save = count_step_and_kill, should_save
{MAIN_SCRIPT}
"""

# After the fourth metrics line, limits every file to 4 kB.
FULL_DISK_SCRIPT = f"""
import resource
from soda_jax.training.metrics_writer import MetricsWriter

write_epoch = MetricsWriter.write_epoch

def write_epoch_and_limit_file_size(writer, *arguments):
    write_epoch(writer, *arguments)
    if writer.line_count == 4:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

MetricsWriter.write_epoch = write_epoch_and_limit_file_size
{MAIN_SCRIPT}
"""


def generate_kill_points(rng):
    """Cycle through pretraining (7 steps per epoch), tokenizer and recommender epochs (27)."""
    phases = (0, 3, 0, 7), (1, 2, 0, 27), (1, 2, 27, 54)
    for index in range(KILL_COUNT):
        stage, epoch_count, start, stop = phases[index % 3]
        step, during_save = int(rng.integers(start, stop)), bool(index % 2)
        if during_save:
            step = next(n for n in range(step - 4, stop) if n % 5 == 0 and n > start)
        yield [stage, int(rng.integers(epoch_count)), step], during_save, rng.uniform(0, 0.03)


def test_train_resumes_bit_identically_after_sigkill(shop_data, reference_run, tmp_path):
    arguments, stderr, partial_save_count = build_train_arguments(shop_data, tmp_path), "", 0
    for kill_point in sorted(generate_kill_points(np.random.default_rng(0))):
        with start_process(
            *arguments, script=SIGKILL_SCRIPT, KILL_POINT=json.dumps(kill_point)
        ) as process:
            stderr += wait_for_exit(process, -signal.SIGKILL)[1]
        partial_save_count += any(tmp_path.glob("checkpoints/*tmp*"))
    with start_process(*arguments) as process:
        stderr += wait_for_exit(process)[1]
    resume_points = re.findall(r"Resuming (\w+).* (\d+) step", stderr)
    print(*re.findall("Resuming.*", stderr), f"Partial saves: {partial_save_count}", sep="\n")
    assert 0 < partial_save_count < KILL_COUNT
    assert {stage for stage, step in resume_points if int(step)} == {"pretraining", "stage"}
    assert_same_models(tmp_path, reference_run)
    assert_same_metrics(tmp_path, reference_run)


def test_train_preserves_checkpoint_when_disk_is_full(shop_data, reference_run, tmp_path):
    arguments = build_train_arguments(shop_data, tmp_path)
    with start_process(*arguments, script=FULL_DISK_SCRIPT) as process:
        _, stderr = wait_for_exit(process, 1)
    assert re.prefixmatch("Error: .*free space", stderr.splitlines()[-1]), stderr
    assert "Traceback" not in stderr
    assert [path.name for path in tmp_path.glob("checkpoints/?")] == ["0"]
    with start_process(*arguments) as process:
        assert "Warning" not in wait_for_exit(process)[1]
    assert_same_models(tmp_path, reference_run)


def test_train_rejects_locked_run_directory(run_failing_command, shop_data, tmp_path):
    with lock_run_directory(tmp_path):
        assert "Another process" in run_failing_command(*build_train_arguments(shop_data, tmp_path))


def test_train_stops_when_another_writer_claims_bucket(shop_data, tmp_path):
    def overwrite_token(_):
        (tmp_path / "train.lock").write_text("other token")

    recipe = load_recipe(*GIN_FILES)
    with pytest.raises(SodaError, match="taken over"):
        train(shop_data, f"file://{tmp_path}", recipe, metrics_callback=overwrite_token)
    assert not any(tmp_path.glob("checkpoints/*"))
