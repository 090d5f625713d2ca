"""Tests of help, dispatch and error reporting."""

import importlib
import subprocess
import sys

import pytest

from soda_jax.cli.interface import COMMANDS
from soda_jax.errors import SodaError


def test_help_imports_neither_jax_nor_numpy():
    program = "import sys; sys.modules.update(jax=None, numpy=None); import soda_jax.__main__"
    process = subprocess.run(
        [sys.executable, "-c", program, "train", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--gin_file" in process.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_import_flag(run_command, command):
    assert "--import " in run_command(command, "--help")


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_run_function(command):
    module = importlib.import_module(f"soda_jax.cli.{COMMANDS[command].group}_commands")
    assert callable(getattr(module, f"run_{command.replace('-', '_')}"))


def test_main_translates_and_sanitizes_errors(run_failing_command, monkeypatch):
    def raise_error(**_):
        raise SodaError("No column a\nb; set `columns.time`.")

    monkeypatch.setattr("soda_jax.cli.run_commands.run_report", raise_error)
    assert run_failing_command("report", "--run=run") == (
        "Error: No column a b; set --time_column.\n"
    )


def test_prepare_does_not_import_jax(tmp_path):
    rows = (f"u{index % 40},i{index % 7},{1_600_000_000 + 3600 * index}" for index in range(400))
    (tmp_path / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    program = "import sys; sys.modules.update(jax=None); import soda_jax.__main__"
    command = [sys.executable, "-c", program, "prepare", "--interactions=log.csv", "--out=data"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "data/data.json").is_file()
