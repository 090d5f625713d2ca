"""Decides when to save and when to stop, so that all hosts do either at the same step."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from soda_jax.errors import SodaError
from soda_jax.runtime.cluster import all_reduce_max

_INTERVAL_VARIABLE = "SODA_JAX_CHECKPOINT_SECONDS"
_DISK_INTERVAL_SECONDS = 30
# Cloud Storage keeps, and bills, every replaced checkpoint for a week by default.
_BUCKET_INTERVAL_SECONDS = 600


@contextlib.contextmanager
def catch_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. Only the main thread can handle signals."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


class CheckpointPolicy:
    def __init__(self, sigterm: threading.Event, is_in_bucket: bool = False):
        default = _BUCKET_INTERVAL_SECONDS if is_in_bucket else _DISK_INTERVAL_SECONDS
        try:
            self.interval_seconds = float(os.environ.get(_INTERVAL_VARIABLE, default))
        except ValueError:
            raise SodaError(
                f"{_INTERVAL_VARIABLE} is not a number; give seconds, or unset it."
            ) from None
        self._sigterm, self._training_seconds, self.should_stop = sigterm, 0.0, False

    def add_time(self, seconds: float) -> None:
        """Count only this run's own time, so that saving costs the same share in a sweep."""
        self._training_seconds += seconds

    def should_save(self, force: bool = False) -> bool:
        is_due = self._training_seconds >= self.interval_seconds
        self.should_stop, is_due = map(bool, all_reduce_max(self._sigterm.is_set(), is_due))
        return self.should_stop or is_due or force

    def reset_timer(self) -> None:
        self._training_seconds = 0.0
