"""Subprocesses for the tests that need several devices or hosts, or that send signals."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import numpy as np
from builders import FIXTURES, SODA_GIN, TINY_GIN

from soda_jax.runs.metrics_log import METRICS_FILE, read_metrics

TIMEOUT_SECONDS = 200
GIN_FILES = SODA_GIN, TINY_GIN, str(FIXTURES / "everything.gin")
# Training must run on an image without DuckDB.
MAIN_SCRIPT = "import sys; sys.modules['duckdb'] = None; import soda_jax.__main__"


def build_train_arguments(data, run, *flags):
    gin_flags = (f"--gin_file={name}" for name in GIN_FILES)
    return "train", f"--data={data}", f"--out={run}", *gin_flags, *flags


@contextlib.contextmanager
def start_process(*arguments, device_count=1, script=MAIN_SCRIPT, **environment_variables):
    """Run the Python source `script`, and kill the process when the context exits."""
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": device_count}
    variables |= environment_variables
    with subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process, expected_status=0):
    """Assert the exit status, and return `(stdout, stderr)`."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status, stderr
    return stdout, stderr


@contextlib.contextmanager
def start_two_hosts(*arguments, cache_root=None, **options):
    """Start a cluster on the loopback interface. With `cache_root`, the hosts share no cache."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    options |= {"SODA_JAX_HEARTBEAT_SECONDS": 10}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                start_process(
                    *arguments,
                    JAX_NUM_PROCESSES=2,
                    JAX_PROCESS_ID=index,
                    **({"SODA_JAX_CACHE": cache_root / str(index)} if cache_root else {}),
                    **options,
                )
            )
            for index in range(2)
        ]


def wait_until(condition, process):
    """Poll `condition`, and fail if `process` exits or the timeout expires first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def count_metrics_lines(run):
    path = run / METRICS_FILE
    return path.read_text().count("\n") if path.exists() else 0


def assert_metrics_close(run, reference_run):
    for actual, expected in zip(read_metrics(run), read_metrics(reference_run), strict=True):
        assert actual.keys() == expected.keys()
        for name in actual.keys() - {"phase", "seconds"}:
            # Rounding may swap near ties, for one of 101 users or a few of 900 items.
            is_discrete = name.startswith("valid") or name == "changed_ids"
            np.testing.assert_allclose(
                actual[name], expected[name], 1e-3, 0.011 if is_discrete else 1e-6, err_msg=name
            )
