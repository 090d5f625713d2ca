"""Tests of `--import`."""

import inspect
import sys
from pathlib import Path

import pytest
from processes import start_two_hosts, wait_for_exit

from soda_jax.cli import (
    evaluation_commands,
    experiment_commands,
    item_commands,
    recommend_commands,
    run_commands,
    serve_commands,
    training_commands,
)
from soda_jax.cli.interface import COMMANDS

COMMAND = "report", "--run=run"


@pytest.fixture(autouse=True)
def isolate_imports(tmp_path, monkeypatch):
    """Work in a temporary directory, with a stub command, and undo imports afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr(run_commands, "run_report", lambda **_: print("command"))
    yield
    for name in [name for name in sys.modules if name.startswith("custom")]:
        del sys.modules[name]


def write_module(file, source):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(source)


def test_import_runs_modules_in_order_before_command(run_command, monkeypatch):
    monkeypatch.setattr("soda_jax.cli.main.tune_allocator", lambda: print("allocator"))
    write_module("custom_package/losses.py", "print(__name__)")
    write_module("plugins/custom_scorers.py", "print(__name__)")
    flags = "--import=custom_package.losses", "--import", "plugins/custom_scorers.py"
    expected = ["allocator", "custom_package.losses", "custom_scorers", "command"]
    assert run_command(*COMMAND, *flags).split() == expected


def test_import_prefers_sys_path_to_working_directory(run_command, tmp_path):
    write_module("installed/custom.py", "print('installed')")
    write_module("custom.py", "print('working directory')")
    sys.path.append(str(tmp_path / "installed"))
    assert run_command(*COMMAND, "--import=custom") == "installed\ncommand\n"


def test_import_appends_file_directory_to_sys_path(run_command, tmp_path):
    write_module("plugins/custom.py", "import custom_sibling")
    write_module("plugins/custom_sibling.py", "")
    expected = [*sys.path, str(tmp_path / "plugins")]
    run_command(*COMMAND, "--import=plugins/custom.py", "--import=plugins/custom.py")
    assert sys.path == expected


def test_command_without_import_preserves_sys_path(run_command):
    expected = list(sys.path)
    run_command(*COMMAND)
    assert sys.path == expected


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("custom_missing", "no module named 'custom_missing'"),
        ("custom_missing.losses", "no module named 'custom_missing'"),
        ("custom_missing.py", "no such file"),
        ("", "expected a dotted module name"),
        (".custom", "expected a dotted module name"),
        ("plugins/custom", "expected a dotted module name"),
        ("json.py", "'json' already refers to"),
        ("custom.v2.py", "contains a dot"),
    ],
)
def test_import_rejects_invalid_module(run_failing_command, module, expected):
    write_module("json.py", "")
    write_module("custom.v2.py", "")
    message = run_failing_command(*COMMAND, f"--import={module}")
    assert module in message
    assert expected in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nraise ValueError('first\\nsecond')", "ValueError at {}, line 2: first\n"),
        ("def fail():\n    1 / 0\nfail()", "ZeroDivisionError at {}, line 2: division"),
        ("import json\njson.loads('')", "JSONDecodeError at {}, line 2: Expecting value"),
        ("\nimport custom_missing", "ModuleNotFoundError at {}, line 2: No module named"),
        ("\ndef (", "SyntaxError at {}, line 2: invalid syntax"),
        ("\nraise SystemExit", "SystemExit at {}, line 2\n"),
    ],
)
def test_import_reports_exception_location(run_failing_command, tmp_path, source, expected):
    write_module("custom.py", source)
    message = run_failing_command(*COMMAND, "--import=custom")
    assert message.startswith(
        f"Error: Cannot import custom: {expected.format(tmp_path / 'custom.py')}"
    )


def test_multi_host_declarations_match_command_functions():
    modules = (
        evaluation_commands,
        experiment_commands,
        item_commands,
        recommend_commands,
        run_commands,
        serve_commands,
        training_commands,
    )
    multi_host_functions = {
        name
        for module in modules
        for name, function in list(vars(module).items())
        if name.startswith("run_")
        and inspect.isfunction(function)
        and "multi_host=True" in inspect.getsource(function)
    }
    assert multi_host_functions == {
        f"run_{name.replace('-', '_')}" for name, command in COMMANDS.items() if command.multi_host
    }


def test_import_may_use_devices_in_cluster():
    source = """
import jax
import jax.numpy as jnp
from soda_jax.cli import evaluation_commands, startup

VALUES = jnp.array([1.0])

def run_evaluate(**_):
    startup.initialize_jax(multi_host=True)
    print(jax.process_count())

evaluation_commands.run_evaluate = run_evaluate
"""
    write_module("custom.py", source)
    package_root = Path(run_commands.__file__).parents[2]
    with start_two_hosts(
        "evaluate", "--run=run", "--import=custom", PYTHONPATH=package_root
    ) as hosts:
        assert [wait_for_exit(host)[0] for host in hosts] == ["2\n", ""]
