"""Keeps the served model up to date with its run directory, in background threads."""

import contextlib
import dataclasses
import gc
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax

from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.io.filesystem import PathLike
from soda_jax.io.object_store import is_remote
from soda_jax.runs.changes import load_changes, read_revision
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.model_files import MODEL_FILE
from soda_jax.runtime.allocator import release_memory
from soda_jax.serving.compiler_process import compile_in_subprocess
from soda_jax.serving.executables import ExecutableStore, MissingExecutableError
from soda_jax.serving.metrics import ServerMetrics
from soda_jax.serving.model import ServedModel

POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.5, 5
MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 5, 300
_JOIN_TIMEOUT_SECONDS = 2
# A step of a reload takes about this long; the requests that queue meanwhile need as long again.
PAUSE_SECONDS = 0.1

_logger = logging.getLogger(__name__)


class ModelReloader:
    """One thread loads new states of the run. Another applies withdrawals, without waiting for it.

    Attributes:
        first_load: Completes when `model` is set, or with the error that prevents it.
        model: Replaced atomically. A search reads it once.
    """

    model: ServedModel

    def __init__(self, run: PathLike, exclude_seen: bool | None = None):
        self.metrics = ServerMetrics()
        self.first_load: Future[None] = Future()
        self.first_load.set_running_or_notify_cancel()  # No waiting request can cancel it.
        self._run, self._exclude_seen = run, exclude_seen
        self._poll_seconds = _BUCKET_POLL_SECONDS if is_remote(run) else POLL_SECONDS
        self._stop_event, self._change_event = threading.Event(), threading.Event()
        self._swap_lock = threading.Lock()

    @contextlib.contextmanager
    def run_threads(self) -> Iterator[None]:
        with _open_executable_directory() as self._executable_directory:
            loader = threading.Thread(target=self._run_loader, name="soda-jax-load", daemon=True)
            loader.start()
            try:
                yield
            finally:
                self._stop_event.set()
                self._change_event.set()
                loader.join(_JOIN_TIMEOUT_SECONDS)  # XLA's compiler cannot be interrupted.

    def _run_loader(self) -> None:
        try:
            self._root = RunDirectory.from_location(self._run)
            revision = read_revision(self._root)
            self._load_first_model()
        except BaseException as error:
            self.first_load.set_exception(error)
            return
        self.first_load.set_result(None)
        threading.Thread(
            target=self._watch_run, args=(revision,), name="soda-jax-watch", daemon=True
        ).start()
        retry_seconds = None
        while True:
            if self._change_event.wait(retry_seconds):
                retry_seconds = None
            self._change_event.clear()
            if self._stop_event.is_set():
                return
            retry_seconds = self._try_reload(retry_seconds)
            self._free_memory()

    def _watch_run(self, revision: Any) -> None:
        """The loader reports any error, since it then fails to read the same files."""
        while not self._stop_event.wait(self._poll_seconds):
            previous_revision = revision
            try:
                revision = read_revision(self._root)
                if revision != previous_revision:
                    with self._swap_lock:
                        self.model = self.model.refresh_withdrawals()
            except Exception:
                revision = None
            if revision != previous_revision:
                self._change_event.set()

    def _try_reload(self, retry_seconds: float | None) -> float | None:
        """Return None after a success, and otherwise the time until the next attempt."""
        self.metrics.is_stale.set(1)
        try:
            self._reload_model()
        except Exception as error:
            if self._stop_event.is_set():
                return None
            retry_seconds = min(2 * (retry_seconds or MIN_RETRY_SECONDS / 2), _MAX_RETRY_SECONDS)
            self.metrics.failed_reloads.inc()
            _logger.warning(
                "Cannot reload %s (%s); still serving version %d, and retrying in %d s.",
                *(self._run, get_first_line(error), self.model.version, retry_seconds),
                exc_info=not isinstance(error, SodaError | OSError),
            )
            return retry_seconds
        self.metrics.is_stale.set(0)
        self.metrics.successful_reloads.inc()
        _logger.info("Reloaded %s, at version %d.", self._run, self.model.version)
        return None

    def _load_first_model(self) -> None:
        executables = ExecutableStore(self._executable_directory)

        def report_compilation(_: bool) -> None:
            _logger.info("Compiling; the first time, this takes up to a minute.")
            executables.before_compile = self._require_running

        executables.before_compile = report_compilation
        self._load_model(executables)

    def _reload_model(self) -> None:
        if _identify_model(self._root) == self._identity:  # Only withdrawals can have changed.
            self._publish_model(self.model)
            return
        compiled_revision = None
        while True:
            revision = read_revision(self._root)
            # An accelerator belongs to one process. After a subprocess, a miss would only repeat.
            uses_subprocess = jax.default_backend() == "cpu" and revision != compiled_revision
            executables = ExecutableStore(self._executable_directory, self.model.executables)
            executables.pause = lambda: time.sleep(PAUSE_SECONDS)
            executables.before_compile = (
                self._defer_compilation if uses_subprocess else self._require_running
            )
            with contextlib.suppress(MissingExecutableError):
                self._load_model(executables)
                return
            _logger.info("Compiling the change to %s.", self._run)
            compile_in_subprocess(self._run, self._executable_directory, self._stop_event)
            compiled_revision = revision

    def _require_running(self, _: bool) -> None:
        require(not self._stop_event.is_set(), "The server is stopping.")

    def _defer_compilation(self, is_portable: bool) -> None:
        self._require_running(is_portable)
        if is_portable:
            raise MissingExecutableError

    def _load_model(self, executables: ExecutableStore) -> None:
        identity = _identify_model(self._root)
        model = ServedModel.load(self._run, executables, self._exclude_seen)
        # After a change during the load, it is unknown which state `model` has.
        is_certain = identity == _identify_model(self._root)
        self._publish_model(model)
        self._identity = identity if is_certain else None

    def _publish_model(self, model: ServedModel) -> None:
        metrics = self.metrics
        model.executables.before_compile = lambda _: metrics.request_compilations.inc()
        model.executables.pause = lambda: None
        with self._swap_lock:  # An item may have been withdrawn since `model` was read.
            self.model = model.refresh_withdrawals()
        metrics.version.set(model.version)
        metrics.item_count.set(len(model.recommender.item_ids))
        metrics.load_time.set(time.time())

    def _free_memory(self) -> None:
        self._stop_event.wait(POLL_SECONDS)  # The previous model's last searches end meanwhile.
        gc.collect()
        release_memory()


def _identify_model(root: RunDirectory) -> tuple[Any, ...]:
    """Return a value that changes as `read_revision` does, except for withdrawals."""
    directory = root.get_serving_run()
    manifest = dataclasses.replace(directory.read_finished_manifest(), changed=False)
    path = directory.path / MODEL_FILE
    modified_ns = path.stat().st_mtime_ns if path.exists() else None
    return str(directory), manifest, modified_ns, load_changes(directory).item_ids


@contextlib.contextmanager
def _open_executable_directory() -> Iterator[Path]:
    """Yield a subdirectory of JAX's compilation cache if that is local, or a temporary one."""
    cache_directory = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if cache_directory and not is_remote(cache_directory):
        yield Path(cache_directory, "serving").absolute()
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            yield Path(directory)
