"""Compiles a run's executables in a subprocess, which shares no GIL or heap with the requests."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from soda_jax.errors import require
from soda_jax.io.filesystem import PathLike

# About a tenth of a busy core. With 19, a saturated server would hardly ever switch.
_NICE_INCREMENT, _POLL_SECONDS = 10, 0.1
# `os.nice` affects one thread and those that it starts later, so it precedes the imports.
_SCRIPT = """
import os, pathlib, sys
os.nice(int(sys.argv[3]))
from soda_jax.serving.executables import ExecutableStore
from soda_jax.serving.model import ServedModel
ServedModel.load(sys.argv[1], ExecutableStore(pathlib.Path(sys.argv[2])))
"""

_logger = logging.getLogger(__name__)


def compile_in_subprocess(run: PathLike, directory: Path, stop_event: threading.Event) -> None:
    """Store the executables of `run` in `directory`, at a low CPU priority.

    An exception in the subprocess is only logged. It may lack a class that this process has
    imported, and any other error recurs when the caller loads the run.

    Raises:
        SodaError: If the subprocess crashes, which this process must not repeat, or is killed
            because `stop_event` is set.
    """
    command = [
        sys.executable,
        "-P",
        "-c",
        _SCRIPT,
        os.fspath(run),
        str(directory),
        str(_NICE_INCREMENT),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        ) as process,
    ):
        while process.poll() is None:
            if stop_event.wait(_POLL_SECONDS):
                process.kill()
                process.wait()
        output.seek(0)
        last_line = output.read().strip().rpartition("\n")[2]
    require(
        process.returncode >= 0,
        f"The compiler process ended with signal {-process.returncode}; check the free memory.",
    )
    if process.returncode:
        _logger.info("The compiler process failed (%s); using a thread instead.", last_line[:200])
