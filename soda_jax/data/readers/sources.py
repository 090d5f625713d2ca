"""Resolution of table arguments: files, parts, zip archives, public datasets and data frames."""

import glob
import os
import re
import urllib.parse
import zipfile
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa

from soda_jax.data.readers.files import Source, decompress_blocks, open_file, write_temporary_file
from soda_jax.data.readers.public_datasets import download_dataset, is_public_dataset
from soda_jax.errors import SodaError, get_first_line, require

TableLike = Any
"""A path, a glob, a public dataset name, or a pandas, Polars or Arrow table."""

_LOG_PATTERNS = "ratings.csv", "ratings.dat", "u.data", "*.inter"
_CATALOGUE_PATTERNS = "movies.csv", "movies.dat", "u.item", "*.item"


def _compute_natural_key(path: Path) -> list[str]:
    """Return a sort key by which part-2 precedes part-10."""
    return [re.sub(r"\d+", lambda match: match[0].zfill(20), name) for name in path.parts]


def _open_path(path: Path, stack: ExitStack) -> Source:
    if not path.is_dir() and (path.exists() or not glob.has_magic(str(path))):
        return open_file(path, stack)
    root = next(parent for parent in (path, *path.parents) if parent.is_dir())
    parts = []
    matches = root.rglob("*") if root == path else root.glob(str(path.relative_to(root)))
    for match in sorted(matches, key=_compute_natural_key):
        names = match.relative_to(root).parts
        # Spark writes _SUCCESS and .crc files, and empty parts; Excel writes ~$ lock files.
        is_hidden = any(name.startswith(("_", ".", "~$")) for name in names)
        if match.is_file() and match.stat().st_size and not is_hidden:
            pairs = (name.split("=", 1) for name in names[:-1] if "=" in name[1:])
            parts.append((match, {key: urllib.parse.unquote(value) for key, value in pairs}))
    require(parts, f"{path} has no data files; check the path.")
    if len(parts) == 1 and not parts[0][1]:
        return open_file(parts[0][0], stack)
    return Source(str(path), parts=tuple(parts))


def _create_source(table: TableLike, parameter: str, stack: ExitStack) -> Source:
    if isinstance(table, str | os.PathLike):
        return _open_path(Path(table), stack)
    try:
        return Source(f"`{parameter}`", pa.table(table))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise SodaError(
            f"`{parameter}` cannot be read ({get_first_line(error)}); provide a path, or a pandas, "
            "Polars or Arrow table with one type per column."
        ) from error


def extract_member(
    archive: Source, stack: ExitStack, patterns: tuple[str, ...] = (), required: bool = True
) -> Source | None:
    """Extract the file that matches `patterns`, if `archive` is a zip file.

    Without a match, extract the archive's only file if `required`, and otherwise return None.
    """
    if archive.suffix != ".zip":
        return None
    archive_bytes = archive.path.stat().st_size
    try:
        with archive.open_bytes() as file, zipfile.ZipFile(file) as zip_file:
            names = [
                name for name in zip_file.namelist() if name[-1] != "/" and "__MACOSX" not in name
            ]
            matches = [
                name for name in names if any(map(PurePosixPath(name.lower()).match, patterns))
            ]
            if not matches and not required:
                return None
            matches = matches or names
            require(
                len(matches) == 1,
                f"{archive} contains {', '.join(matches[:8]) or 'no files'}; "
                "extract it and provide the path of one file, or a glob of parts.",
            )
            with zip_file.open(matches[0]) as member:
                blocks = decompress_blocks(archive.name, member, archive_bytes)
                path = write_temporary_file(blocks, stack)
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise SodaError(
            f"{archive} is not a readable zip archive ({get_first_line(error)}); "
            "delete it and download it again."
        ) from error
    return open_file(path, stack, f"{archive}:{matches[0]}", archive_bytes)


def resolve_catalogue_source(items: TableLike, stack: ExitStack) -> Source:
    source = _create_source(items, "items", stack)
    return extract_member(source, stack, _CATALOGUE_PATTERNS) or source


class Sources(NamedTuple):
    log: Source
    catalogue: Source | None
    is_catalogue_bundled: bool
    """A bundled catalogue covers more than the log, so only the log's items are read from it."""


def resolve_sources(interactions: TableLike, items: TableLike | None, stack: ExitStack) -> Sources:
    """Download a public dataset if one is named. The sources are valid until `stack` closes."""
    catalogue = None
    if is_public_dataset(interactions):
        interactions, *catalogue_paths = download_dataset(interactions, items is None)
        catalogue = open_file(catalogue_paths[0], stack) if catalogue_paths else None
    log = _create_source(interactions, "interactions", stack)
    if items is None:
        catalogue = catalogue or extract_member(log, stack, _CATALOGUE_PATTERNS, required=False)
    else:
        catalogue = resolve_catalogue_source(items, stack)
    log = extract_member(log, stack, _LOG_PATTERNS) or log
    return Sources(log, catalogue, is_catalogue_bundled=items is None and catalogue is not None)
