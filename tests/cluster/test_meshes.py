"""Tests of training on several devices and hosts."""

import json
import re
import signal

import pytest
from builders import TINY_DEFAULT_GIN, TINY_GIN, build_epoch, create_small_shop
from processes import (
    GIN_FILES,
    MAIN_SCRIPT,
    assert_metrics_close,
    build_train_arguments,
    count_metrics_lines,
    start_process,
    start_two_hosts,
    wait_for_exit,
    wait_until,
)

from soda_jax import Recommender, load_recipe
from soda_jax.data.dataset import Dataset
from soda_jax.data.training_batches import TrainingBatches

RUN_ON_LEADER_SCRIPT = """
import sys, time
from soda_jax import SodaError
from soda_jax.runtime import cluster

cluster.join_cluster()
cluster._KEEPALIVE_INTERVAL_SECONDS = 0.01
print(cluster.run_on_leader(lambda: time.sleep(0.5) or "result"))
try:
    cluster.run_on_leader(lambda: open(sys.argv[1]))
except SodaError as error:
    print(error)
"""


def test_fixture_batches_require_padding_on_four_devices():
    recipe = load_recipe(*GIN_FILES)
    batches = TrainingBatches(create_small_shop().training, 6, recipe.batch_size, True)
    row_count = len(build_epoch(batches)[0].items)
    sizes = row_count, recipe.pretraining.batch_size, recipe.validation_users
    assert all(size % 4 for size in sizes)


@pytest.mark.parametrize(
    "axes", [pytest.param({"data": 2, "tensor": 2}, marks=pytest.mark.slow), {"fsdp": -1}], ids=str
)
def test_train_on_four_devices_matches_one_device(shop_data, reference_run, tmp_path, axes):
    arguments = build_train_arguments(shop_data, tmp_path, f"--gin.MESH={axes}")
    with start_process(*arguments, device_count=4) as process:
        assert "on 4 CPU" in wait_for_exit(process)[1]
    assert_metrics_close(tmp_path, reference_run)


@pytest.mark.slow
def test_distilled_default_on_four_devices_matches_one_device(
    run_command, shop_data, default_run, tmp_path
):
    arguments = ["train", f"--data={shop_data}", "--norefit", "--gin.EPOCHS=1"]
    arguments += [f"--gin_file={name}" for name in ("default.gin", "distill.gin", TINY_DEFAULT_GIN)]
    arguments += [f"--gin.TEACHER={default_run}", "--gin.Distillation.max_events=600"]
    run_command(*arguments, f"--out={tmp_path / 'one'}")
    arguments += [f"--out={tmp_path / 'four'}", "--gin.MESH={'fsdp': 2, 'tensor': 2}"]
    with start_process(*arguments, device_count=4) as process:
        wait_for_exit(process)
    assert_metrics_close(tmp_path / "four", tmp_path / "one")


@pytest.mark.slow
def test_train_published_t5_with_muon_on_four_devices_matches_one_device(
    run_command, shop_data, tmp_path
):
    gin_flags = (f"--gin_file={name}" for name in ("tiger.gin", TINY_GIN, "kmeans.gin"))
    overrides = "--gin.EPOCHS=1", "--gin.Muon.precision=float32"
    arguments = "train", f"--data={shop_data}", *gin_flags, *overrides
    sharded_flags = f"--out={tmp_path / 'sharded'}", "--gin.MESH={'fsdp': 2, 'tensor': 2}"
    with start_process(*arguments, *sharded_flags, device_count=4) as process:
        run_command(*arguments, f"--out={tmp_path / 'reference'}")
        assert "on 4 CPU" in wait_for_exit(process)[1]
    assert_metrics_close(tmp_path / "sharded", tmp_path / "reference")


def test_train_resumes_on_another_mesh_after_mid_epoch_sigterm(
    run_command, shop_data, reference_run, tmp_path
):
    arguments = build_train_arguments(shop_data, tmp_path)
    # A call is one step, and only SIGTERM saves within an epoch.
    script = "from soda_jax.training import epoch; epoch.CallSizer.get_step_limit = lambda *_: 1\n"
    mesh_flag, script = "--gin.MESH={'fsdp': -1}", script + MAIN_SCRIPT
    with start_process(*arguments, mesh_flag, script=script, device_count=4) as process:
        wait_until(lambda: count_metrics_lines(tmp_path) >= 4, process)
        process.send_signal(signal.SIGTERM)
        assert "SIGTERM" in wait_for_exit(process, 143)[1]
    (progress_file,) = tmp_path.glob("checkpoints/*/position/metadata")
    assert json.loads(progress_file.read_text())["step"] > 0
    run_command(*arguments)
    assert_metrics_close(tmp_path, reference_run)


def test_pipeline_on_two_hosts_resumes_from_bucket_after_host_failure(
    shop_data, reference_run, tmp_path
):
    data_url, run_url = (f"file://{tmp_path}/bucket/{name}" for name in ("data", "run"))
    Dataset.load(shop_data).save(data_url)
    _, *flags = build_train_arguments(data_url, run_url, "--gin.MESH={'fsdp': -1}")
    run_directory = tmp_path / "bucket" / "run"
    with start_two_hosts("pipeline", *flags, cache_root=tmp_path) as (leader, follower):
        wait_until(lambda: any(run_directory.glob("checkpoints/0")), leader)
        follower.kill()
        _, stderr = wait_for_exit(leader, 1)
        assert stderr.splitlines()[-1].startswith("Error: ")
        assert "Traceback" not in stderr
    with start_two_hosts("pipeline", *flags, cache_root=tmp_path) as (leader, follower):
        stdout, stderr = wait_for_exit(leader)
        assert "Resuming" in stderr
        assert wait_for_exit(follower) == ("", "")
    assert stdout.startswith("Test split")
    assert_metrics_close(run_directory, reference_run)
    actual, expected = (
        Recommender(run).recommend([["P001", "P017"]])[0] for run in (run_url, reference_run)
    )
    assert actual.scores == pytest.approx(expected.scores, abs=0.05)


def test_run_on_leader_broadcasts_result_and_error(tmp_path):
    with start_two_hosts(tmp_path / "missing.txt", script=RUN_ON_LEADER_SCRIPT) as hosts:
        for host in hosts:
            assert re.search(r"result\n.*/missing\.txt", wait_for_exit(host)[0])
