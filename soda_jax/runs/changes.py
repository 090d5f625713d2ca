"""The items that were added to a run, or withdrawn from it, after training."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.strings import Strings
from soda_jax.embeddings.neighbors import Neighbors
from soda_jax.io.arrays import load_arrays, save_arrays
from soda_jax.io.manifests import wrap_read_errors
from soda_jax.runs.directory import MANIFEST_FILE, REFIT_DIRECTORY, RunDirectory
from soda_jax.runs.item_tables import load_items
from soda_jax.runs.migrations import migrate_changes

_CHANGES_FILE = "changes.safetensors"
NEIGHBOR_COUNT = 32


class CatalogueChanges(NamedTuple):
    """Added items are indexed after the trained ones. A run and its refit share theirs."""

    item_ids: list[str]
    titles: list[str]
    vectors: Float[np.ndarray, "new dim"]
    """In the space of `ItemVectors.content`."""
    neighbors: Neighbors
    substitutes: Int[np.ndarray, " new"]
    """The nearest trained item, which replaces a new item in the model's input."""
    withdrawn: Int[np.ndarray, " withdrawn"]
    attributes: Mapping[str, list[str]] = {}
    """One value per added item, as in `Dataset.attributes`; "" if it has none."""

    @classmethod
    def create_empty(cls) -> CatalogueChanges:
        no_items, neighbors = np.zeros(0, np.int32), Neighbors.create_empty(0, NEIGHBOR_COUNT)
        return cls([], [], np.zeros((0, 0)), neighbors, no_items, no_items)


def _encode_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _read_changes_file(directory: RunDirectory) -> dict[str, np.ndarray]:
    path = directory.path / _CHANGES_FILE
    return load_arrays(path) if directory.read_manifest().changed or path.exists() else {}


def _read_root_arrays(root: RunDirectory) -> dict[str, np.ndarray]:
    """Return `withdrawn_ids`, which apply to all versions, and each version's `VERSION/NAME`."""
    arrays = _read_changes_file(root)
    if "withdrawn_ids" in arrays:
        return arrays
    refit = root.get_subdirectory(REFIT_DIRECTORY)
    refit_arrays = _read_changes_file(refit) if refit.has_manifest() else {}
    files = [file for file in (arrays, refit_arrays) if file]
    with wrap_read_errors(root.path, "add-items"):
        return migrate_changes(files, load_items(root).item_ids) if files else {}


def _get_withdrawn_ids(arrays: dict[str, np.ndarray]) -> Strings:
    return Strings(json.loads(arrays["withdrawn_ids"].tobytes()) if arrays else [])


def load_withdrawn_ids(directory: RunDirectory) -> Strings:
    """Return the withdrawn ids of the run that `directory` belongs to. A model may lack some."""
    root = directory.get_root()
    arrays = _read_root_arrays(root)
    with wrap_read_errors(root.path, "add-items"):
        return _get_withdrawn_ids(arrays)


def load_changes(directory: RunDirectory) -> CatalogueChanges:
    """Return the changes to the model in `directory`: a run, its refit or one of its versions."""
    root, changes = directory.get_root(), CatalogueChanges.create_empty()
    arrays, prefix = _read_root_arrays(root), f"{directory.read_manifest().version}/"
    with wrap_read_errors(root.path, "add-items"):
        if f"{prefix}names" in arrays:
            item_ids, titles = json.loads(arrays[f"{prefix}names"].tobytes())
            changes = CatalogueChanges(
                item_ids,
                titles,
                vectors=arrays[f"{prefix}vectors"],
                neighbors=Neighbors(arrays[f"{prefix}neighbors"], arrays[f"{prefix}cosines"]),
                substitutes=arrays[f"{prefix}substitutes"],
                withdrawn=changes.withdrawn,
                attributes=json.loads(bytes(arrays.get(f"{prefix}attributes", b"{}"))),
            )
        withdrawn_ids = _get_withdrawn_ids(arrays)
    if not len(withdrawn_ids):
        return changes
    indices = (load_items(directory).item_ids + changes.item_ids).find_indices(withdrawn_ids)
    return changes._replace(withdrawn=np.sort(indices[indices >= 0]))


def save_changes(root: RunDirectory, directory: RunDirectory, changes: CatalogueChanges) -> None:
    """Replace the changes to the model in `directory`. They are in one file, to be atomic."""
    arrays = _read_root_arrays(root)
    item_ids = load_items(directory).item_ids + changes.item_ids
    # After a rollback, a withdrawn item may be unknown until a later update brings it back.
    stored_ids = _get_withdrawn_ids(arrays)
    unknown_ids = stored_ids[np.flatnonzero(item_ids.find_indices(stored_ids) < 0)]
    added_arrays = {
        "names": _encode_json([changes.item_ids, changes.titles]),
        "vectors": changes.vectors,
        "neighbors": changes.neighbors.items,
        "cosines": changes.neighbors.cosines,
        "substitutes": changes.substitutes,
        "attributes": _encode_json(dict(changes.attributes)),
    }
    version = directory.read_manifest().version
    arrays |= {f"{version}/{name}": array for name, array in added_arrays.items()}
    arrays["withdrawn_ids"] = _encode_json([*item_ids[changes.withdrawn], *unknown_ids])
    save_arrays(root.path / _CHANGES_FILE, arrays)
    # A copy of the run that lacks the file must fail, instead of restoring withdrawn items.
    root.update_manifest(changed=True)


def read_revision(root: RunDirectory) -> tuple[Any, ...]:
    """Return a value that changes whenever the run's recommendations may. It reads little."""
    root.download_changes()
    path = root.path / _CHANGES_FILE
    status = path.stat() if path.exists() else None
    return (
        str(serving := root.get_serving_run()),
        (serving.path / MANIFEST_FILE).stat().st_mtime_ns,
        status and (status.st_mtime_ns, status.st_ino),
    )
