"""Runs a `soda-jax` command or a function in a separate process."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from harness.process import get_command_cache

type RemoteCall = Callable[..., Any]
"""Takes a function and its arguments, and returns the result from another process."""


class CommandResult(NamedTuple):
    output: str
    seconds: float
    peak_gb: float
    """Includes memory-mapped pages, and is at least the parent's resident size."""


def start_command(directory: Path, *arguments: object, **streams: Any) -> subprocess.Popen[str]:
    """Start a command that caches compiled functions and text embeddings only in `directory`."""
    environment = os.environ | {"SODA_JAX_CACHE": str(get_command_cache(directory))}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-m", "soda_jax", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, **streams)


def run_command(directory: Path, *arguments: object) -> CommandResult:
    """Run a command to its end. Raise `RuntimeError` with its standard error if it fails."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = start_command(directory, *arguments, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(
                f"soda-jax {arguments[0]} exited with status {process.returncode}: {stderr.read()}"
            )
        return CommandResult(stdout.read(), seconds, usage.ru_maxrss * 1024 / 1e9)


@contextlib.contextmanager
def open_subprocess(initializer: Callable[[], None] | None = None) -> Iterator[RemoteCall]:
    """Yield a `RemoteCall` to one spawned process, which inherits no heap or allocator setting."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as executor:
        yield lambda *arguments, **options: executor.submit(*arguments, **options).result()


def call_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Keep this process small, since a later command's peak memory starts from its parent's."""
    with open_subprocess() as call_remotely:
        return call_remotely(function, *arguments)
