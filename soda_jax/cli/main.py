"""Argument parsing, dispatch and exit statuses. Heavy imports wait until a command runs."""

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

from soda_jax.cli.interface import COMMANDS, FLAGS
from soda_jax.errors import (
    SodaError,
    Terminated,
    format_error,
    get_first_line,
    require,
    suggest_name,
    wrap_no_space_errors,
)
lazy from soda_jax.cli.logs import print_log_records
lazy from soda_jax.cli.messages import format_message
lazy from soda_jax.cli.startup import initialize_jax
lazy from soda_jax.cli.user_modules import import_user_module
lazy from soda_jax.runtime.allocator import tune_allocator

_OVERRIDE_PREFIX = "--gin."


def _format_overview() -> str:
    rows = [f"  {name:<10} {command.summary}" for name, command in COMMANDS.items()]
    footer = "soda-jax COMMAND --help lists its flags."
    return "\n".join(["Usage: soda-jax COMMAND [flags]", "", *rows, "", footer])


def _format_command_help(name: str) -> str:
    command = COMMANDS[name]
    rows = []
    for flag in command.flag_names:
        row = f"  --{flag:<13} {command.get_help(flag)}"
        if flag in command.required:
            row += " (required)"
        elif default := command.get_default(flag):
            row += f" (default: {default})"
        rows.append(row)
    return "\n".join([f"Usage: soda-jax {name} [flags]", "", command.summary, "", *rows])


def _parse_flags(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the flag values by name, plus `overrides` if the command accepts gin files."""
    command, flag_values = COMMANDS[name], flags.FlagValues()
    for flag in command.flag_names:
        default = command.get_default(flag)
        FLAGS[flag].define(flag, default, command.get_help(flag), flag_values=flag_values)
    accepts_gin = "gin_file" in flag_values
    overrides = [text for text in arguments if accepts_gin and text.startswith(_OVERRIDE_PREFIX)]
    try:
        _, *positional = flag_values([name, *(text for text in arguments if text not in overrides)])
    except flags.UnrecognizedFlagError as error:
        suggestion = suggest_name(f"--{error.flagname}", (f"--{flag}" for flag in flag_values))
        raise SodaError(f"`{name}` has no flag --{error.flagname}. {suggestion}") from None
    except flags.Error as error:
        raise SodaError(f"{error}; see `soda-jax {name} --help`.") from None
    require(
        not positional,
        f"Unexpected positional argument {' '.join(positional)!r}; "
        "write --NAME VALUE or --gin.NAME=VALUE.",
    )
    values = flag_values.flag_values_dict()
    for flag in command.required:
        require(values[flag], f"`{name}` requires --{flag}; see `soda-jax {name} --help`.")
    if accepts_gin:
        values["overrides"] = [text.removeprefix(_OVERRIDE_PREFIX) for text in overrides]
    return values


def _run_command(name: str, flag_values: dict[str, Any]) -> None:
    command = COMMANDS[name]
    tune_allocator()  # Must precede any import that starts a thread.
    with print_log_records():
        if user_modules := flag_values.pop("import"):
            # Module-level code may use a device or compile, and JAX must be configured and have
            # joined the cluster by then. Otherwise the command does this after checking its flags.
            initialize_jax(command.multi_host)
            for user_module in user_modules:
                import_user_module(user_module)
        module = importlib.import_module(f"soda_jax.cli.{command.group}_commands")
        getattr(module, f"run_{name.replace('-', '_')}")(**flag_values)


def _dispatch_command(name: str, arguments: Sequence[str]) -> None:
    if name in ("--help", "-h", "help"):
        print(_format_overview())
        return
    require(name in COMMANDS, f"Unknown command {name!r}. {suggest_name(name, COMMANDS)}")
    if {"--help", "-h"} & set(arguments):
        print(_format_command_help(name))
    else:
        _run_command(name, _parse_flags(name, arguments))


def _is_in_cluster() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _report_failure(message: str, exit_status: int) -> int:
    """Print `message` and return `exit_status`. In a cluster, exit immediately instead."""
    if not _is_in_cluster():
        print(format_message(message), file=sys.stderr, flush=True)
        return exit_status
    # JAX's threads go on logging their failures, which must not split or follow the message.
    with os.fdopen(os.dup(2), "w", errors="backslashreplace") as stderr:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        print(format_message(message), file=stderr)
    os._exit(exit_status)  # JAX's shutdown barrier would wait for hosts that may be down.


def _discard_stdout() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush_stdout() -> None:
    """Raise a write error now; at exit, Python would print it as an ignored exception."""
    try:
        sys.stdout.flush()
    except OSError:
        _discard_stdout()
        raise


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default `sys.argv[1:]`) and return its exit status."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        with wrap_no_space_errors("the output or the temporary directory, $TMPDIR"):
            _dispatch_command(name, arguments)
            _flush_stdout()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        _discard_stdout()
    except (SodaError, OSError) as error:
        with contextlib.suppress(OSError):
            _flush_stdout()
        return _report_failure(f"Error: {format_error(error)}", 1)
    except Terminated:
        message = "Stopped by SIGTERM, after a checkpoint. The same command resumes."
        print("Stopped by SIGTERM." if name == "update" else message, file=sys.stderr)
        return 143  # All hosts stop after the same step, so they reach JAX's shutdown barrier.
    except KeyboardInterrupt:
        message = "Interrupted."
        if "gin_file" in COMMANDS[name].optional:
            message += " The same command resumes from the last checkpoint, if there is one."
        return _report_failure(message, 130)
    except Exception as error:
        if not _is_in_cluster():
            raise
        return _report_failure(
            f"Error: the multi-host job failed ({get_first_line(error)[:200]}); check whether "
            "another host has stopped, then run the same command on all hosts to resume.",
            1,
        )
    return 0
