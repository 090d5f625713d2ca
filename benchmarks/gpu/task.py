"""A task, and the files that it leaves in its directory, OUT/NAME."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

lazy from harness.machine import describe_machine

from soda_jax.io.filesystem import write_atomically

type Result = dict[str, Any]


class Context(NamedTuple):
    """The arguments that every measurement takes."""

    data: Path
    directory: Path
    """For the task's runs and result."""
    add_ons: Sequence[str]
    """Gin files that follow those of every recipe."""
    start_time: float
    """`time.time()` when the process was created, minus the seconds of interrupted attempts."""

    def get_elapsed_seconds(self) -> float:
        return time.time() - self.start_time


class Task(NamedTuple):
    name: str
    measure: Callable[[Context], Result]
    is_cold: bool = False
    """Whether it starts with an empty compilation cache."""
    is_resumable: bool = False
    """Whether it continues from its directory after an interruption, instead of restarting."""
    runs_command: bool = False
    """Whether it calls the command line, which configures the process itself."""


class Attempts(NamedTuple):
    """The attempts at a task that ended without a result."""

    seconds: float = 0.0
    error: str | None = None
    """The last line of the log, if the latest attempt failed."""


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in `path`, or an empty one if there is no such file."""
    return json.loads(path.read_text()) if path.exists() else {}


def read_result(directory: Path) -> Result:
    return read_json(directory / "result.json")


def read_attempts(directory: Path) -> Attempts:
    return Attempts(**read_json(directory / "attempts.json"))


def write_attempts(directory: Path, attempts: Attempts) -> None:
    write_json(directory / "attempts.json", attempts._asdict())


def run_task(task: Task, context: Context) -> None:
    result = task.measure(context) | {
        "seconds": context.get_elapsed_seconds(),
        "is_resumed": read_attempts(context.directory).seconds > 0,
        "machine": describe_machine(),
    }
    write_json(context.directory / "result.json", result)
