"""Tests that a lack of space gives one line, wherever a write fails."""

import errno
import os
import subprocess
import sys
import warnings
from pathlib import Path

import duckdb
import numpy as np
import pytest

from soda_jax.cli import startup
from soda_jax.cli.logs import print_log_records
from soda_jax.errors import NoSpaceError, SodaError, wrap_no_space_errors
from soda_jax.io.filesystem import write_atomically
from soda_jax.training.metrics_writer import MetricsWriter

NO_SPACE = os.strerror(errno.ENOSPC)
FULL_DEVICE = Path("/dev/full")
requires_full_device = pytest.mark.skipif(not FULL_DEVICE.exists(), reason="Needs /dev/full.")


@requires_full_device
@pytest.mark.parametrize("is_cache", [False, True])
def test_write_atomically_names_directory_and_keeps_old_file(tmp_path, monkeypatch, is_cache):
    monkeypatch.setenv("SODA_JAX_CACHE", str(tmp_path if is_cache else tmp_path / "cache"))
    (path := tmp_path / "vectors.npy").write_text("old")

    def save_vectors():
        with write_atomically(path) as temporary_path:
            temporary_path.symlink_to(FULL_DEVICE)
            np.save(temporary_path, np.zeros(10**5))

    with pytest.raises(NoSpaceError, match=NO_SPACE) as raised:
        save_vectors()
    assert f"write to {tmp_path} (" in str(raised.value)
    assert ("SODA_JAX_CACHE" in str(raised.value)) == is_cache
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@requires_full_device
def test_metrics_writer_reports_full_disk(tmp_path):
    writer = MetricsWriter(tmp_path, 0)
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "metrics.jsonl").symlink_to(FULL_DEVICE)
    with pytest.raises(NoSpaceError, match=NO_SPACE):
        writer.write_epoch("tokenizer", 0, {"loss": 1.0})
    writer.close()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_main_reports_full_disk_of_dependency(run_failing_command, monkeypatch, is_wrapped):
    def raise_error(**_):
        error = duckdb.IOException(f'Could not write file "spill.tmp": {NO_SPACE}')
        if is_wrapped:
            raise SodaError("The table is truncated; export it again.") from error
        raise error

    monkeypatch.setattr("soda_jax.cli.run_commands.run_report", raise_error)
    assert f"({NO_SPACE}); free space" in run_failing_command("report", "--run=run")


def test_wrap_no_space_errors_ignores_quoted_user_text():
    with pytest.raises(SodaError, match=r"^Unknown item"), wrap_no_space_errors("out"):
        raise SodaError(f"Unknown item {NO_SPACE!r}.")


@requires_full_device
def test_main_reports_full_standard_output():
    with FULL_DEVICE.open("w") as stdout:
        command = sys.executable, "-m", "soda_jax", "--help"
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)


def test_cache_warning_handler_reports_full_disk_once(tmp_path, capsys):
    handle_warning = startup._wrap_cache_warning_handler(warnings.showwarning, tmp_path)
    with print_log_records():
        for name in ("jit_a", "jit_b"):
            handle_warning(
                f"Error writing persistent compilation cache entry for '{name}': {NO_SPACE}"
            )
    assert capsys.readouterr().err.count("SODA_JAX_CACHE") == 1


def test_suppress_closed_loop_errors_forwards_other_errors(monkeypatch):
    class FailingFinalizer(str):
        def __del__(self):
            raise RuntimeError(str(self))

    messages = []
    monkeypatch.setattr(sys, "unraisablehook", lambda error: messages.append(str(error.exc_value)))
    startup._suppress_closed_loop_errors.__wrapped__()
    FailingFinalizer("Event loop is closed")
    FailingFinalizer("Other")
    assert messages == ["Other"]
