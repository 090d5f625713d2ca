"""Versioned JSON manifests, which identify and describe an output directory."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from soda_jax.errors import SodaError, get_first_line, require, wrap_no_space_errors
from soda_jax.io.filesystem import write_atomically

FORMAT_VERSION = 8


def write_manifest(path: Path, content: dict[str, Any]) -> None:
    """Write `content` and the current `format_version` atomically to `path`."""
    manifest = {"format_version": FORMAT_VERSION, **content}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(path: Path, command: str) -> dict[str, Any]:
    """Read a manifest written by `soda-jax <command>`, rejecting a newer `format_version`."""
    require(
        path.is_file(),
        f"{path.parent} has no {path.name}; pass a directory written by `soda-jax {command}`.",
    )
    with wrap_read_errors(path.parent, command):
        manifest: dict[str, Any] = json.loads(path.read_text())
        require(
            manifest["format_version"] <= FORMAT_VERSION,
            f"{path.parent} has format version {manifest['format_version']}, but this release "
            f"reads versions up to {FORMAT_VERSION}; upgrade soda-jax.",
        )
    return manifest


@contextlib.contextmanager
def wrap_read_errors(directory: Path, command: str) -> Iterator[None]:
    """Convert any exception from reading a missing or truncated file into a `SodaError`."""
    try:
        with wrap_no_space_errors(directory):  # Opening checkpoints creates their directory.
            yield
    except SodaError:
        raise
    except Exception as error:
        raise SodaError(
            f"{directory} is corrupt ({get_first_line(error)}); "
            f"restore it or run `soda-jax {command}` again."
        ) from error
