"""Runs a part's tasks in subprocesses, until they finish or the part's timeout expires."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from harness.process import get_command_cache

import soda_jax
from gpu.plan import Part
from gpu.task import Attempts, Task, read_attempts, read_result, write_attempts
from soda_jax.io.filesystem import remove_path

WORKER_COMMAND = sys.executable, "-m", "gpu.worker"
CHECKPOINT_TIMEOUT_SECONDS = 20
"""From SIGTERM to SIGKILL."""
_POLL_INTERVAL_SECONDS = 0.1


class Runner(NamedTuple):
    data: Path
    out: Path
    add_ons: Sequence[str] = ()

    def run_part(self, part: Part, timeout_seconds: float) -> None:
        """Attempt each task that has no result. A task's failure does not affect the others."""
        tasks = [task for task in part.tasks if not read_result(self.out / task.name)]
        stop_event = threading.Event()
        with ThreadPoolExecutor(len(part.tasks) if part.is_concurrent else 1) as executor:
            try:
                futures = [executor.submit(self._attempt_task, task, stop_event) for task in tasks]
                wait(futures, timeout_seconds)
            finally:
                stop_event.set()
        for future in futures:
            future.result()

    def _attempt_task(self, task: Task, stop_event: threading.Event) -> None:
        if stop_event.is_set():
            return
        directory = self.out / task.name
        if not task.is_resumable:
            remove_path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        start_time, log_path = time.time() - read_attempts(directory).seconds, directory / "log.txt"
        print(f"{task.name}: started, with output in {log_path}", file=sys.stderr)
        with log_path.open("a") as log:
            process = subprocess.Popen(
                [*WORKER_COMMAND, self.data, directory, repr(start_time), *self.add_ons],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_create_environment(task, directory),
                process_group=0,  # Its peers' processes then receive the same signals.
            )
        is_interrupted = _wait_for_process(process, stop_event)
        if read_result(directory):
            status = "finished"
        else:
            last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            error = None if is_interrupted else f"status {process.returncode}: {last_line}"
            write_attempts(directory, Attempts(time.time() - start_time, error))
            status = f"failed with {error}" if error else "interrupted"
        print(f"{task.name}: {status}", file=sys.stderr)


def _create_environment(task: Task, directory: Path) -> dict[str, str]:
    # The package need not be installed, and the peers and concurrent tasks need device memory.
    paths = Path(__file__).parents[1], Path(soda_jax.__file__).parents[1], os.getenv("PYTHONPATH")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if task.is_cold:
        environment["SODA_JAX_CACHE"] = str(get_command_cache(directory))
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    return environment


def _wait_for_process(process: subprocess.Popen[bytes], stop_event: threading.Event) -> bool:
    """Wait for `process`, end its process group, and return whether `stop_event` interrupted it."""
    while process.poll() is None and not stop_event.wait(_POLL_INTERVAL_SECONDS):
        pass
    if is_interrupted := process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(CHECKPOINT_TIMEOUT_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return is_interrupted
