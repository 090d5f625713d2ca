"""A run's location, local or in a bucket: its manifest, its lock and its uploads."""

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from soda_jax.errors import require
from soda_jax.io.filesystem import (
    LOCK_FILE,
    PathLike,
    is_empty_or_missing,
    is_temporary_path,
    remove_path,
    write_atomically,
)
from soda_jax.io.locks import acquire_lock
from soda_jax.io.manifests import read_manifest, wrap_read_errors, write_manifest
from soda_jax.io.object_store import CHECKPOINT_DIRECTORY, Mirror, is_remote
from soda_jax.runs.manifest import RunManifest
from soda_jax.runs.migrations import migrate_manifest
from soda_jax.runtime.cluster import is_leader, run_on_leader

MANIFEST_FILE = "run.json"
REFIT_DIRECTORY, VERSIONS_DIRECTORY = "refit", "versions"
_NESTED_SUFFIX = re.compile(rf"/({REFIT_DIRECTORY}|{VERSIONS_DIRECTORY}/\d+)/*$")
_TENSORBOARD_DIRECTORY = "tensorboard"


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path
    mirror: Mirror | None = None
    """For a run in a bucket, in whose local copy `path` is."""
    writer_token: str | None = None
    """Identifies the process that holds the lock."""

    @classmethod
    def from_location(cls, location: PathLike) -> RunDirectory:
        return _open_directory(location)

    def __str__(self) -> str:
        if not self.mirror:
            return str(self.path)
        relative_parts = self.path.relative_to(self.mirror.path).parts
        return "/".join([self.mirror.url.rstrip("/"), *relative_parts])

    def get_subdirectory(self, name: str) -> RunDirectory:
        """Return a nested run's directory. In a bucket, this is what downloads it."""
        directory = dataclasses.replace(self, path=self.path / name)
        directory.download_changes()
        return directory

    def get_root(self) -> RunDirectory:
        """Return the run that this is the refit or a version of, and otherwise this run."""
        location = str(self) if self.mirror else str(self.path.resolve())
        root_location = _NESTED_SUFFIX.sub("", location)
        if root_location == location or self.read_manifest().holds_out:
            return self
        root = RunDirectory.from_location(root_location)
        return root if root.has_manifest() else self

    def get_version(self, version: int) -> RunDirectory:
        """Version 0 is the refit if it has finished, and otherwise this run."""
        if version:
            return self.get_subdirectory(f"{VERSIONS_DIRECTORY}/{version}")
        refit = self.get_subdirectory(REFIT_DIRECTORY)
        return refit if refit.is_finished() else self

    def get_serving_run(self) -> RunDirectory:
        return self.get_version(self.read_manifest().serving_version)

    @property
    def checkpoint_location(self) -> str:
        root = str(self).removeprefix("file://") if self.mirror else self.path.resolve()
        return f"{root}/{CHECKPOINT_DIRECTORY}"

    def has_manifest(self) -> bool:
        return (self.path / MANIFEST_FILE).is_file()

    def is_finished(self) -> bool:
        return self.has_manifest() and self.read_manifest().finished

    def read_manifest(self) -> RunManifest:
        fields = read_manifest(self.path / MANIFEST_FILE, "train")
        with wrap_read_errors(self.path, "train"):
            return RunManifest.from_json(migrate_manifest(fields, self.path))

    def read_finished_manifest(self) -> RunManifest:
        manifest = self.read_manifest()
        require(
            manifest.finished,
            f"{self} has not finished training; repeat its `soda-jax train` command to resume it.",
        )
        return manifest

    def write_manifest(self, manifest: RunManifest) -> None:
        write_manifest(self.path / MANIFEST_FILE, dataclasses.asdict(manifest))

    def update_manifest(self, **fields: Any) -> None:
        self.write_manifest(dataclasses.replace(self.read_manifest(), **fields))

    def write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(text)

    def write_on_leader(self, write: Callable[[], None]) -> None:
        """Call `write` on the leader. Afterwards every host can read what it wrote."""
        run_on_leader(write)
        run_on_leader(self.upload_changes)
        if not is_leader():
            self.download_changes()

    def download_changes(self) -> None:
        """Update the local copy of this run, but not of the runs nested in it.

        Only the writer gets the TensorBoard events, which it replaces when it resumes.
        """
        if not self.mirror:
            return
        run = self.path.relative_to(self.mirror.path)
        is_writer = bool(self.writer_token) and is_leader()

        def select_names(names: set[str]) -> set[str]:
            runs = {path.parent for path in map(Path, names) if path.name == MANIFEST_FILE}
            return {
                name
                for name in names
                if next((parent for parent in Path(name).parents if parent in runs), None) == run
                and (is_writer or not Path(name).is_relative_to(run / _TENSORBOARD_DIRECTORY))
            }

        self.mirror.pull(select_names)

    def claim_bucket(self) -> None:
        """Become the writer of a bucket, which has no locks, by overwriting its token."""
        if self.mirror and self.writer_token:
            with self.mirror.open_bucket() as (filesystem, root):
                filesystem.pipe_file(f"{root}/{LOCK_FILE}", self.writer_token.encode())

    def upload_changes(self) -> None:
        if self.mirror:
            with self.mirror.open_bucket() as (filesystem, root):
                require(
                    filesystem.cat_file(f"{root}/{LOCK_FILE}").decode() == self.writer_token,
                    f"Another process has taken over {self}; leave the run to it.",
                )
            self.mirror.push()


def _open_directory(location: PathLike, writer_token: str | None = None) -> RunDirectory:
    mirror = Mirror(str(location)) if is_remote(location) else None
    directory = RunDirectory(mirror.path if mirror else Path(location), mirror, writer_token)
    directory.download_changes()
    return directory


@contextlib.contextmanager
def lock_run_directory(
    location: PathLike, remedy: str = "wait for it, or choose another `out`"
) -> Iterator[RunDirectory]:
    """Hold an exclusive lock on the run at `location` for the duration of the context.

    Buckets have no locks: the newest writer calls `claim_bucket`, and the previous one raises at
    its next upload.

    Raises:
        SodaError: If another process holds the lock, or `location` holds something else.
    """
    directory = _open_directory(location, writer_token=uuid.uuid4().hex)
    mirror = directory.mirror

    def acquire_run_lock() -> None:
        require(
            directory.has_manifest()
            or (not mirror.list_versions() if mirror else is_empty_or_missing(directory.path)),
            f"{directory} holds something that is not a run; choose another `out`.",
        )
        require(
            stack.enter_context(acquire_lock(directory.path / LOCK_FILE, blocking=False)),
            f"Another process is working on {directory}; {remedy}.",
        )
        for path in directory.path.iterdir():
            if is_temporary_path(path) and path.name != LOCK_FILE:
                remove_path(path)

    with contextlib.ExitStack() as stack:
        run_on_leader(acquire_run_lock)
        yield directory


@contextlib.contextmanager
def lock_finished_run(location: PathLike) -> Iterator[RunDirectory]:
    """Lock the finished run at `location`, or the one whose refit or version is there."""
    directory = RunDirectory.from_location(location)
    directory.read_finished_manifest()
    with lock_run_directory(str(directory.get_root()), remedy="wait for it") as root:
        yield root
