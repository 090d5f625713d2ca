"""Tests of reloading, through the routes."""

import gc
import shutil
import threading
import time
import weakref

import builders
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient
from processes import TIMEOUT_SECONDS

import soda_jax
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.model_files import MODEL_FILE
from soda_jax.serving import compiler_process
from soda_jax.serving.executables import MissingExecutableError
from soda_jax.serving.model import ServedModel
from soda_jax.serving.reloader import ModelReloader
from soda_jax.serving.routes import create_app


@pytest.fixture
def run(default_run, tmp_path):
    return shutil.copytree(default_run, tmp_path / "run")


@pytest.fixture
def reloader(run, monkeypatch):
    monkeypatch.setattr("soda_jax.serving.reloader.POLL_SECONDS", 0.02)
    monkeypatch.setattr("soda_jax.serving.reloader.MIN_RETRY_SECONDS", 0.1)
    monkeypatch.setattr("soda_jax.serving.reloader.PAUSE_SECONDS", 0)
    monkeypatch.setattr(compiler_process, "_NICE_INCREMENT", 0)  # Other tests would starve it.
    return ModelReloader(run)


@pytest.fixture
def client(reloader):
    gc.freeze()  # As `serve` does; otherwise each collection takes long.
    with TestClient(create_app(reloader)) as client:
        assert client.get("/health").status_code == 200
        yield client
        assert read_metric(reloader, "request_compilations_total") == 0
    gc.unfreeze()


def read_metric(reloader, name, **labels):
    return reloader.metrics.registry.get_sample_value(f"soda_jax_{name}", labels)


def recommend_items(client, **fields):
    response = client.post("/recommend", json={"history": ["P001"], **fields})
    return response.raise_for_status().json()["items"]


def wait_until(condition, client):
    """Also check that requests succeed meanwhile."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert len(recommend_items(client)) == 10
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_for_version(client, version):
    wait_until(lambda: client.get("/ready").json()["version"] == version, client)


def create_version(default_run, run):
    """Copy the model to version 1, without serving it."""
    directory = RunDirectory(shutil.copytree(default_run, run / "versions/1"))
    directory.update_manifest(version=1, holds_out=False)
    return directory.path


def test_server_is_live_but_not_ready_while_loading(reloader, monkeypatch):
    event, original_load = threading.Event(), ServedModel.load
    monkeypatch.setattr(ServedModel, "load", lambda *x: event.wait() and original_load(*x))
    with TestClient(create_app(reloader)) as client:
        assert [client.get(path).status_code for path in ("/live", "/ready")] == [200, 503]
        event.set()
        assert len(recommend_items(client)) == 10
        assert client.get("/ready").json() == {"status": "ok", "items": 900, "version": 0}


def test_reloader_withdraws_and_restores_without_loading(client, reloader, run):
    item, executables = recommend_items(client)[0], reloader.model.executables
    soda_jax.add_items(run, withdraw=[item])
    wait_until(lambda: item not in recommend_items(client), client)
    soda_jax.add_items(run, restore=[item])
    wait_until(lambda: item in recommend_items(client), client)
    wait_until(lambda: read_metric(reloader, "reloads_total", outcome="success"), client)
    assert reloader.model.executables is executables


def test_reloader_switches_version_and_frees_previous_model(client, reloader, run, default_run):
    references = [weakref.ref(x) for x in (reloader.model.recommender, reloader.model.executables)]
    create_version(default_run, run)
    RunDirectory(run).update_manifest(serving_version=1)
    wait_for_version(client, 1)
    wait_until(lambda: not any(reference() for reference in references), client)
    assert read_metric(reloader, "model_version") == 1


def test_reloader_retries_broken_version(client, reloader, run, default_run, caplog):
    path = create_version(default_run, run) / MODEL_FILE
    path.write_bytes(b"corrupt")
    RunDirectory(run).update_manifest(serving_version=1)
    wait_until(lambda: "still serving version 0" in caplog.text, client)
    assert read_metric(reloader, "reloads_total", outcome="failure") > 0
    assert read_metric(reloader, "model_stale") == 1
    shutil.copy(default_run / MODEL_FILE, path)  # The revision stays the same.
    wait_for_version(client, 1)
    wait_until(lambda: read_metric(reloader, "model_stale") == 0, client)


def test_reloader_withdraws_during_compilation(client, run, default_run, monkeypatch):
    started_event, finished_event = threading.Event(), threading.Event()
    original_load = ServedModel.load

    def load_once_compiled(*arguments):
        if not finished_event.is_set():
            raise MissingExecutableError
        return original_load(*arguments)

    def block_compilation(*_):
        started_event.set()
        finished_event.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(ServedModel, "load", load_once_compiled)
    monkeypatch.setattr("soda_jax.serving.reloader.compile_in_subprocess", block_compilation)
    create_version(default_run, run)
    RunDirectory(run).update_manifest(serving_version=1)
    wait_until(started_event.is_set, client)
    item = recommend_items(client)[0]
    soda_jax.add_items(run, withdraw=[item])
    wait_until(lambda: item not in recommend_items(client), client)
    assert client.get("/ready").json()["version"] == 0
    finished_event.set()
    wait_for_version(client, 1)
    assert item not in recommend_items(client)


def test_compile_in_subprocess_stops_on_event(run, tmp_path):
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(soda_jax.SodaError, match="signal 9"):
        compiler_process.compile_in_subprocess(run, tmp_path, stop_event)


def test_compile_in_subprocess_only_logs_exception(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(compiler_process, "_SCRIPT", "import user_classes")
    with caplog.at_level("INFO", "soda_jax"):
        compiler_process.compile_in_subprocess(run, tmp_path, threading.Event())
    assert "No module named 'user_classes'" in caplog.text


def test_reloader_compiles_added_items_in_subprocess(client, run, monkeypatch):
    monkeypatch.delattr("soda_jax.serving.executables._compile_function")
    item_ids = [f"new{index}" for index in range(3)]
    soda_jax.add_items(run, pa.table({"id": item_ids}), builders.create_small_shop().vectors[:3])
    wait_until(lambda: client.get("/health").json()["items"] == 903, client)
    assert sorted(recommend_items(client, allow=item_ids)) == item_ids


@pytest.mark.slow
def test_reloader_follows_update_and_rollback(client, run):
    events = pa.table({"user": ["new user"] * 3, "item": ["P001", "new", "P002"]})
    vectors = builders.create_small_shop().vectors[:1]
    soda_jax.update(run, events, pa.table({"id": ["new"]}), vectors)
    wait_for_version(client, 1)
    assert recommend_items(
        client, history=None, user="new user", exclude_seen=False, allow=["new"]
    ) == ["new"]
    soda_jax.rollback(run)
    wait_for_version(client, 0)
    assert client.post("/recommend", json={"user": "new user"}).status_code == 422
