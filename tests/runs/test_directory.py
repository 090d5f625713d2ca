"""Tests of what a host copies from a run in a bucket."""

import shutil

import pytest

from soda_jax import SodaError
from soda_jax.runs import directory as directory_module
from soda_jax.runs.directory import RunDirectory, lock_run_directory

RUN_FILES = {"run.json", "vectors/a.npy"}
REFIT_FILES = {"refit/run.json", "refit/vectors/a.npy"}
OTHER_FILES = {"tensorboard/events", "shared/sasrec/run.json", "shared/sasrec/vectors/a.npy"}


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths} - {"train.lock"}


@pytest.fixture
def remote_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SODA_JAX_CACHE", str(tmp_path / "cache"))
    run = tmp_path / "bucket" / "run"
    for name in RUN_FILES | REFIT_FILES | OTHER_FILES:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)
    return run


def test_get_subdirectory_downloads_nested_run_on_demand(remote_run):
    directory = RunDirectory.from_location(f"file://{remote_run}")
    assert list_files(directory.path) == RUN_FILES
    directory.get_subdirectory("refit")
    assert list_files(directory.path) == RUN_FILES | REFIT_FILES


def test_write_on_leader_downloads_only_that_run_to_follower(remote_run, monkeypatch):
    monkeypatch.setattr(directory_module, "is_leader", lambda: False)
    monkeypatch.setattr(directory_module, "run_on_leader", lambda action: None)
    with lock_run_directory(f"file://{remote_run}") as directory:
        (remote_run / "new").touch()
        directory.write_on_leader(lambda: None)
    assert list_files(directory.path) == RUN_FILES | {"new"}


def test_upload_changes_deletes_only_what_writer_deleted(remote_run):
    url = f"file://{remote_run}"
    shutil.rmtree(RunDirectory.from_location(url).get_subdirectory("refit").path)
    with lock_run_directory(url) as directory:
        directory.claim_bucket()
        shutil.rmtree(directory.path / "tensorboard")
        directory.upload_changes()
    assert list_files(remote_run) == RUN_FILES | REFIT_FILES | OTHER_FILES - {"tensorboard/events"}


def test_from_location_deletes_outdated_copy_of_nested_run(remote_run):
    RunDirectory.from_location(f"file://{remote_run}").get_subdirectory("refit")
    (remote_run / "refit/run.json").write_text("changed")
    directory = RunDirectory.from_location(f"file://{remote_run}")
    assert list_files(directory.path) == RUN_FILES | {"refit/vectors/a.npy"}


def test_lock_run_directory_rejects_other_bucket_contents_without_download(remote_run, tmp_path):
    with (
        pytest.raises(SodaError, match="not a run"),
        lock_run_directory(f"file://{remote_run.parent}"),
    ):
        pass
    assert not any((tmp_path / "cache").rglob("*.npy"))
