"""The command that serves a trained run."""

import sys

from soda_jax.cli.logs import print_uvicorn_warnings
from soda_jax.cli.startup import initialize_jax
lazy from soda_jax.serving.app import serve

# With Python's 5 ms, a request would wait that long at each system call while a reload has the GIL.
_SWITCH_INTERVAL_SECONDS = 0.0005


def run_serve(run: str, host: str, port: int, exclude_seen: bool | None) -> None:
    initialize_jax()
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        with print_uvicorn_warnings():
            serve(run, host, port, exclude_seen)
    finally:
        sys.setswitchinterval(previous_interval)
