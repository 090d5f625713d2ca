"""Atomic writes and path utilities for the local file system."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from soda_jax.errors import wrap_no_space_errors

LOCK_FILE = "train.lock"
_TEMPORARY_PREFIX = ".partial-"

type PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary file or directory path that is renamed to `path` if the block succeeds."""
    path = path.resolve()
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            remove_path(temporary_path)


def wrap_write_errors(path: Path) -> contextlib.AbstractContextManager[None]:
    """Convert a lack of space into a `NoSpaceError` that names the directory of `path`."""
    if path.is_relative_to(cache_directory := get_cache_directory().resolve()):
        remedy = "free space there, or set SODA_JAX_CACHE to another directory,"
        return wrap_no_space_errors(cache_directory, remedy)
    return wrap_no_space_errors(
        next((x for x in path.parents if _TEMPORARY_PREFIX not in str(x)), path)
    )


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def is_temporary_path(path: Path) -> bool:
    """Return whether `path` is a lock file or an incomplete write, as a killed process leaves."""
    return path.name == LOCK_FILE or path.name.startswith(_TEMPORARY_PREFIX)


def is_empty_or_missing(path: Path) -> bool:
    """Return whether `path` is missing or is a directory that contains only temporary paths."""
    return not path.exists() or (path.is_dir() and all(map(is_temporary_path, path.iterdir())))


def get_cache_directory() -> Path:
    """Return `$SODA_JAX_CACHE`, which defaults to `soda-jax` in the XDG cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "soda-jax"
    return Path(os.environ.get("SODA_JAX_CACHE") or default)
