"""The process-wide settings that the command line applies and the library does not."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

lazy import jax

import soda_jax
lazy from soda_jax.cli.logs import print_log_records
lazy from soda_jax.cli.startup import initialize_jax
lazy from soda_jax.runtime.progress import console


def get_command_cache(directory: Path) -> Path:
    """Return the `SODA_JAX_CACHE` of the commands that run in `directory`."""
    return directory / "cache"


@contextlib.contextmanager
def configure_process(compilation_cache: Path | None = None) -> Iterator[None]:
    """Tune the allocator, set the compilation cache and print the library's log records.

    Enter it before using any lazy import. A `SodaError` exits with a one-line message.
    """
    soda_jax.tune_allocator()
    if compilation_cache:
        jax.config.update("jax_compilation_cache_dir", str(compilation_cache))
    initialize_jax()
    try:
        with print_log_records():
            yield
    except soda_jax.SodaError as error:
        sys.exit(f"Error: {error}")


@contextlib.contextmanager
def configure_timed_process(is_quiet: bool = True) -> Iterator[Path]:
    """Configure the process with an empty cache, and yield the temporary directory that holds it.

    Commands that run in that directory share the cache. `is_quiet` hides logs and progress bars.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        configure_process(get_command_cache(Path(directory)) / "compiled"),
    ):
        console.quiet = is_quiet
        yield Path(directory)
