"""Tests of the command line's logging configuration."""

import contextlib
import io
import logging
import subprocess
import sys

import pytest
from builders import get_exit_status

from soda_jax.cli.logs import defer_data_records, print_log_records, print_uvicorn_warnings
from soda_jax.errors import SodaError
from soda_jax.runtime import progress

DATA_LOGGER = logging.getLogger("soda_jax.data.readers.example")
TRAINING_LOGGER = logging.getLogger("soda_jax.training.example")


@pytest.mark.parametrize(
    ("level", "message", "extra", "expected"),
    [
        (logging.DEBUG, "Text.", {}, ""),
        (logging.INFO, "[bold]Text.", {}, "[bold]Text.\n"),
        (logging.WARNING, "Set `mesh_axes`.", {}, "Warning: Set --mesh.\n"),
        (logging.INFO, "a\x1b[2J\nb\rc\u2028d", {}, "a [2J b c d\n"),
        (logging.INFO, "a\x1b[2J\nb\rc", {"multiline": True}, "a [2J\nb c\n"),
    ],
)
def test_print_log_records_formats_record(capsys, level, message, extra, expected):
    with print_log_records():
        TRAINING_LOGGER.log(level, "%s", message, extra=extra)
    assert capsys.readouterr() == ("", expected)


def test_print_log_records_is_silent_on_quiet_console(capsys, monkeypatch):
    monkeypatch.setattr(progress.console, "quiet", True)
    with print_log_records():
        TRAINING_LOGGER.warning("Text.")
    assert capsys.readouterr().err == ""


def test_print_log_records_bypasses_root_handlers(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(stream)])
    with print_log_records():
        TRAINING_LOGGER.warning("During.")
    TRAINING_LOGGER.warning("After.")
    assert stream.getvalue() == "After.\n"


def test_main_prints_record_once_per_call(capsys, monkeypatch):
    monkeypatch.setattr(
        "soda_jax.cli.run_commands.run_report", lambda **_: TRAINING_LOGGER.info("Text.")
    )
    for _ in range(2):
        assert get_exit_status("report", "--run=run") == 0
        assert capsys.readouterr().err == "Text.\n"


def test_defer_data_records_delays_only_data_records(capsys):
    with print_log_records():
        with defer_data_records():
            DATA_LOGGER.warning("Data.")
            TRAINING_LOGGER.info("Training.")
            assert capsys.readouterr().err == "Training.\n"
        assert capsys.readouterr().err == "Warning: Data.\n"


def test_defer_data_records_discards_records_on_error(capsys):
    with print_log_records():
        with contextlib.suppress(SodaError), defer_data_records():
            DATA_LOGGER.info("During.")
            raise SodaError("Invalid input.")
        DATA_LOGGER.info("After.")
    assert capsys.readouterr().err == "After.\n"


def test_print_uvicorn_warnings_omits_access_log(capsys):
    with print_uvicorn_warnings():
        logging.getLogger("uvicorn.access").info("GET /health")
        logging.getLogger("uvicorn.error").warning("Invalid request.")
    assert capsys.readouterr() == ("", "WARNING:  Invalid request.\n")


def test_silence_dependency_loggers_applies_to_later_imports():
    program = """
import sys
from soda_jax.cli.logs import silence_dependency_loggers
silence_dependency_loggers()
assert "optuna" not in sys.modules
import optuna
from absl import logging
logging.error("Save failed.")
optuna.create_study().optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=1)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
