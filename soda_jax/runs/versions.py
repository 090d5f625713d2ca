"""The versions that updates write in `RUN/versions`, and the switch between them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from soda_jax.errors import require
from soda_jax.io.filesystem import is_temporary_path, remove_path, write_atomically
from soda_jax.runs.directory import MANIFEST_FILE, VERSIONS_DIRECTORY, RunDirectory
from soda_jax.runs.manifest import RunManifest

MAX_STORED_VERSIONS = 4


def list_served_updates(manifest: RunManifest) -> list[dict[str, Any]]:
    """Return the records of the updates that led to the served version, oldest first."""
    records, version = [], manifest.serving_version
    while version:
        records.append(manifest.updates[version - 1])
        version = records[-1]["previous_version"]
    return records[::-1]


@contextlib.contextmanager
def write_version(root: RunDirectory, version: int) -> Iterator[RunDirectory]:
    """Yield a temporary directory that becomes `version`, which nothing serves yet."""
    path = root.get_version(version).path
    _remove_unused_versions(root)  # A killed update may have left one.
    with write_atomically(path) as temporary_path:
        temporary_path.mkdir()
        yield RunDirectory(temporary_path)
    root.claim_bucket()
    root.upload_changes()


def serve_new_version(root: RunDirectory, record: dict[str, Any]) -> None:
    updates = [*root.read_manifest().updates, record]
    for earlier in updates[-2 * MAX_STORED_VERSIONS :] if root.mirror else ():
        root.get_version(earlier["version"])  # A mirror deletes only what it has downloaded.
    root.update_manifest(serving_version=record["version"], updates=updates)
    root.upload_changes()
    _remove_unused_versions(root)
    root.upload_changes()


def serve_previous_version(root: RunDirectory) -> None:
    records = list_served_updates(root.read_manifest())
    require(records, f"{root} serves the model that it was trained with; there is no earlier one.")
    version = records[-1]["previous_version"]
    require(
        root.get_version(version).is_finished(),
        f"Version {version} of {root} has been deleted, since a run stores its latest "
        f"{MAX_STORED_VERSIONS}; train a new run instead.",
    )
    root.claim_bucket()
    root.write_on_leader(lambda: root.update_manifest(serving_version=version))


def _remove_unused_versions(root: RunDirectory) -> None:
    records = list_served_updates(root.read_manifest())[-MAX_STORED_VERSIONS:]
    used_names = {str(record["version"]) for record in records}
    for path in (root.path / VERSIONS_DIRECTORY).glob("*"):
        if path.name not in used_names and (path.name.isdigit() or is_temporary_path(path)):
            remove_path(path / MANIFEST_FILE)  # A partly removed version must not look finished.
            remove_path(path)
