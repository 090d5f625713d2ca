"""Process-wide settings that a command applies before it first uses JAX."""

import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

lazy import jax

from soda_jax.cli.logs import silence_dependency_loggers
from soda_jax.errors import SodaError, find_no_space_cause, get_first_line
from soda_jax.io.filesystem import get_cache_directory
lazy from soda_jax.runtime.cluster import is_leader, join_cluster

_logger = logging.getLogger(__name__)


@functools.cache  # Wrap the hook once.
def _suppress_closed_loop_errors() -> None:
    """Ignore the error that every pending write reports after a checkpoint save has failed."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable


def _wrap_cache_warning_handler(
    show_warning: Callable[..., None], cache_directory: Path
) -> Callable[..., None]:
    """Return a `warnings.showwarning` that deletes corrupt compilation cache entries.

    SIGKILL or a full disk can truncate an entry. JAX would warn about it on every run and never
    replace it. A full disk is reported once, and is no error because the cache is optional.
    """

    @functools.cache
    def report_no_space(cause: str) -> None:
        _logger.warning(
            "Cannot write to the compilation cache %s (%s), so the next command compiles again; "
            "free space there, or set SODA_JAX_CACHE to another directory.",
            cache_directory,
            cause,
        )

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        pattern = r"Error \w+ persistent compilation cache entry for '(\w+)'"
        if match := re.prefixmatch(pattern, str(message)):
            for entry in cache_directory.glob(f"{match[1]}-*"):
                entry.unlink(missing_ok=True)
            if cause := find_no_space_cause(Warning(message)):
                report_no_space(cause)
        else:
            show_warning(message, *args, **kwargs)

    return handle_warning


@functools.cache  # A second call would duplicate the descriptor that now points to /dev/null.
def _reserve_stdout_for_results() -> None:
    """Discard all standard output except what the leader writes to `sys.stdout`.

    Only the leader prints results, and the native collective libraries write to descriptor 1.
    """
    sys.stdout.flush()
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    sys.stdout = os.fdopen(os.dup(1) if is_leader() else null_descriptor, "w", buffering=1)
    os.dup2(null_descriptor, 1)


def _initialize_backend() -> None:
    """Report a missing plugin or an unusable device in one line, before any work starts."""
    try:
        jax.devices()
    except RuntimeError as error:
        raise SodaError(
            f"JAX cannot use the accelerator ({get_first_line(error)[:240]}); install '.[cuda]' or "
            "'.[tpu]', check the driver and that no other process holds the device, or set "
            "JAX_PLATFORMS=cpu."
        ) from error


def initialize_jax(multi_host: bool = False) -> None:
    """Configure the compilation cache, warning filters and dependency loggers. Idempotent.

    Args:
        multi_host: Also join the cluster, if the environment describes one. That must precede
            the first use of a device.
    """
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache_directory = get_cache_directory() / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        warnings.showwarning = _wrap_cache_warning_handler(warnings.showwarning, cache_directory)
    _suppress_closed_loop_errors()
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    silence_dependency_loggers()
    if multi_host:
        join_cluster()
        _initialize_backend()
        if jax.process_count() > 1:
            _reserve_stdout_for_results()
