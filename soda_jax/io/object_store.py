"""Access to object-store directories, such as `gs://bucket/run`, through a local mirror."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

lazy import fsspec

from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.io.filesystem import (
    PathLike,
    get_cache_directory,
    is_temporary_path,
    write_atomically,
)
from soda_jax.io.locks import acquire_lock

# Not mirrored: every host reads and writes its shards directly in the bucket, through Orbax.
CHECKPOINT_DIRECTORY = "checkpoints"
# Cloud Storage has the first field, and a file system the last.
_VERSION_FIELDS = "generation", "size", "mtime", "ino"


def is_remote(location: PathLike) -> bool:
    return bool(re.prefixmatch(r"(gs|file)://", str(location)))


def get_local_directory(location: PathLike) -> Path:
    """Return `location` if it is local, and otherwise its mirror after pulling it."""
    return Mirror(str(location)).pull() if is_remote(location) else Path(location)


@dataclasses.dataclass(frozen=True)
class Mirror:
    """A copy of the remote directory `url` in the local cache."""

    url: str

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(self.url.rstrip("/").encode()).hexdigest()[:16]
        return get_cache_directory() / "remote" / digest

    @contextlib.contextmanager
    def open_bucket(self) -> Iterator[tuple[Any, str]]:
        """Yield the fsspec file system and the path of `url` in it. Errors become `SodaError`."""
        try:
            yield fsspec.url_to_fs(self.url.rstrip("/"), auto_mkdir=True, use_listings_cache=False)
        except SodaError:
            raise
        except Exception as error:
            raise SodaError(
                f"{self.url} could not be read or written ({get_first_line(error)}); "
                "check the URL, your credentials and the free space."
            ) from error

    def get_soft_delete_seconds(self) -> int:
        """Return how long the bucket retains deleted objects, or 0 if its policy is unreadable."""
        with contextlib.suppress(SodaError), self.open_bucket() as (filesystem, root):
            policy = filesystem.info(root.partition("/")[0]).get("softDeletePolicy", {})
            return int(policy.get("retentionDurationSeconds", 0))
        return 0

    def list_versions(self) -> dict[str, str]:
        """Return the version of each remote file by its name relative to `url`."""
        with self.open_bucket() as (filesystem, root):
            objects = filesystem.find(root, detail=True)
        require(
            list(objects) != [root], f"{self.url} is a file; give the URL of a directory instead."
        )
        # The Cloud console and gcsfuse represent a directory by an empty object whose name ends in
        # a slash. Other clients omit the slash.
        parents = {str(parent) for key in objects for parent in PurePosixPath(key).parents}
        return {
            name: _get_version(info)
            for key, info in objects.items()
            if not (key.endswith("/") or key in parents or info["type"] == "directory")
            and _is_mirrored(Path(name := key.removeprefix(f"{root}/")))
        }

    def pull(self, select_names: Callable[[set[str]], set[str]] = set) -> Path:
        """Download new and changed objects, apply remote deletions, and return `path`.

        Args:
            select_names: Takes the names of all remote files, and returns those to download.
                Outdated local copies of the others are deleted.
        """
        with self._lock_sync_state() as sync_state, self.open_bucket() as (filesystem, root):
            versions, mtimes = self.list_versions(), self._get_local_mtimes()
            # Retain files that are not uploaded yet, unless the remote directory was deleted.
            deleted_names = sync_state.keys() - versions if versions else {*sync_state, *mtimes}
            outdated_names = {
                name
                for name, version in versions.items()
                if sync_state.get(name, [None])[0] != version or name not in mtimes
            }
            download_names = outdated_names & select_names(set(versions))
            # Without its entry, `push` does not take a missing file for a local deletion.
            for name in deleted_names | (outdated_names - download_names):
                if name in mtimes:
                    (self.path / name).unlink(missing_ok=True)
                sync_state.pop(name, None)
            for name in download_names:
                require(
                    (self.path / name).resolve().is_relative_to(self.path.resolve()),
                    f"{self.url} has an object named {name!r}, which resolves outside the "
                    "directory; remove it.",
                )
                with write_atomically(self.path / name) as temporary_path:
                    filesystem.get_file(f"{root}/{name}", str(temporary_path))
                sync_state[name] = [versions[name], (self.path / name).stat().st_mtime_ns]
        return self.path

    def push(self) -> None:
        """Upload new and changed files, and apply local deletions.

        A manifest marks its directory as complete, so manifests are uploaded last, from the
        innermost to the outermost.
        """
        with self._lock_sync_state() as sync_state, self.open_bucket() as (filesystem, root):
            mtimes = self._get_local_mtimes()
            for name in sorted(mtimes, key=lambda name: (name.endswith(".json"), -len(name))):
                if sync_state.get(name, [None])[-1] != mtimes[name]:
                    filesystem.put_file(str(self.path / name), f"{root}/{name}")
                    version = _get_version(filesystem.info(f"{root}/{name}"))
                    sync_state[name] = [version, mtimes[name]]
            for name in sync_state.keys() - mtimes.keys():
                with contextlib.suppress(FileNotFoundError):
                    filesystem.rm_file(f"{root}/{name}")
                del sync_state[name]

    @contextlib.contextmanager
    def _lock_sync_state(self) -> Iterator[dict[str, list]]:
        """Yield `{name: [remote version, local mtime]}` as of the last sync, and save changes."""
        state_path = self.path.with_suffix(".json")
        self.path.mkdir(parents=True, exist_ok=True)
        with acquire_lock(state_path.with_suffix(".lock")):
            sync_state = json.loads(state_path.read_text()) if state_path.exists() else {}
            yield sync_state
            with write_atomically(state_path) as temporary_path:
                temporary_path.write_text(json.dumps(sync_state))

    def _get_local_mtimes(self) -> dict[str, int]:
        names = (file.relative_to(self.path) for file in self.path.rglob("*") if file.is_file())
        return {
            name.as_posix(): (self.path / name).stat().st_mtime_ns
            for name in names
            if _is_mirrored(name)
        }


def _get_version(info: dict[str, Any]) -> str:
    """Unlike fsspec's `ukey`, this needs no request per file besides the listing."""
    return " ".join(str(info.get(field)) for field in _VERSION_FIELDS)


def _is_mirrored(relative_path: Path) -> bool:
    return bool(relative_path.parts) and not any(
        part == CHECKPOINT_DIRECTORY or is_temporary_path(Path(part))
        for part in relative_path.parts
    )
