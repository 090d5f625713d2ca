"""Conversion between T5X checkpoints and named arrays."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from flax import serialization, traverse_util

from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.io.filesystem import write_atomically

_T5X_FORMAT_VERSION = 3
_MAX_INLINE_ARRAY_SIZE = 2**16
_MIN_FACTORED_DIM = 128
_MSGPACK_FILE, _ORBAX_METADATA_FILE, _ORBAX_ITEM = "checkpoint", "_METADATA", "state"
_ORBAX_PLACEHOLDER = "PLACEHOLDER://"
_WEIGHT_PREFIX, _STATE_PREFIX = "t5.", "t5x_state."

type Arrays = dict[str, Any]
"""T5 weights under the prefix `t5.`, and T5X's step and optimizer state under `t5x_state.`."""


def read_checkpoint(path: Path) -> Arrays:
    """Read a `checkpoint_<step>` directory or its msgpack file, in the Orbax or legacy layout.

    Raises:
        SodaError: If `path` is no such checkpoint, or lacks an array or a chunk of one.
    """
    msgpack_path = path
    if path.is_dir():
        msgpack_path = (
            path / _ORBAX_ITEM if (path / _ORBAX_ITEM).is_dir() else path
        ) / _MSGPACK_FILE
    try:
        optimizer = _read_tree(msgpack_path)
        trees = {_WEIGHT_PREFIX: optimizer["target"], _STATE_PREFIX: optimizer["state"]}
        return {
            prefix + re.sub(r"\blayers_(\d+)", r"layers.\1", name): _read_leaf(
                msgpack_path.parent, leaf
            )
            for prefix, tree in trees.items()
            for name, leaf in traverse_util.flatten_dict(
                tree, is_leaf=lambda _, node: _is_zarr_spec(node), sep="."
            ).items()
            if leaf is not None
        }
    except (OSError, ValueError, KeyError, TypeError, AssertionError) as error:
        raise SodaError(
            f"{path} is not a complete T5X checkpoint ({get_first_line(error)}); "
            "pass a checkpoint_<step> directory with all its files."
        ) from error


def write_checkpoint(arrays: Arrays, directory: Path) -> None:
    """Write a T5X checkpoint atomically, in the legacy layout, which both checkpointers restore.

    Arrays without either prefix are omitted. T5X's strict restore requires an optimizer state for
    every weight, so `arrays` without any get the initial state of its default optimizer.
    """
    leaves: dict[str, Any] = {"state.step": np.zeros((), np.int32)}
    for name, array in arrays.items():
        if name.startswith((_WEIGHT_PREFIX, _STATE_PREFIX)):
            suffix = re.sub(r"\blayers\.(\d+)", r"layers_\1", name).partition(".")[2]
            leaves[f"{'target' if name.startswith(_WEIGHT_PREFIX) else 'state'}.{suffix}"] = array
    if not any(key.startswith("state.param_states.") for key in leaves):
        leaves |= {
            f"state.param_states.{key.removeprefix('target.')}.{slot}": moments
            for key, weight in leaves.items()
            if key.startswith("target.")
            for slot, moments in _create_adafactor_state(weight.shape).items()
        }
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        for key, array in leaves.items():
            if array.size > _MAX_INLINE_ARRAY_SIZE:
                leaves[key] = _write_zarr(temporary_directory, key, array)
        optimizer = traverse_util.unflatten_dict(leaves, sep=".")
        optimizer.setdefault("target", {})
        optimizer["state"].setdefault("param_states", {})
        content = {"version": _T5X_FORMAT_VERSION, "optimizer": optimizer}
        (temporary_directory / _MSGPACK_FILE).write_bytes(serialization.msgpack_serialize(content))


def _create_adafactor_state(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Create T5X's zero moments for a vector or a matrix. An unused slot has one element."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("m", "v", "v_row", "v_col"), (1,))
    if len(shape) == 2 and min(shape) >= _MIN_FACTORED_DIM:
        shapes |= {"v_row": (min(shape),), "v_col": (max(shape),)}
    else:
        shapes["v"] = shape
    return {slot: np.zeros(slot_shape, np.float32) for slot, slot_shape in shapes.items()}


def _read_tree(msgpack_path: Path) -> dict[str, Any]:
    """Read `{target, state}`, whose leaves are arrays, zarr specs or Orbax placeholders."""
    metadata_path = msgpack_path.with_name(_ORBAX_METADATA_FILE)
    if metadata_path.is_file() and not msgpack_path.exists():  # Recent Orbax writes no msgpack.
        return _read_orbax_metadata(metadata_path)
    content = serialization.msgpack_restore(msgpack_path.read_bytes())
    if "version" not in content:  # The Orbax layout has no envelope.
        return content
    require(
        content["version"] == _T5X_FORMAT_VERSION,
        f"{msgpack_path} has T5X format {content['version']}; "
        f"save it again as format {_T5X_FORMAT_VERSION}.",
    )
    return content["optimizer"]


def _read_orbax_metadata(path: Path) -> dict[str, Any]:
    leaves = {}
    for entry in json.loads(path.read_bytes())["tree_metadata"].values():
        keys = tuple(str(key["key"]) for key in entry["key_metadata"])
        # Not `skip_deserialize`, which also marks the arrays of a missing msgpack file.
        is_array = entry["value_metadata"]["value_type"] in ("jax.Array", "np.ndarray", "scalar")
        leaves[keys] = _ORBAX_PLACEHOLDER + ".".join(keys) if is_array else None
    return traverse_util.unflatten_dict(leaves)


def _is_zarr_spec(value: Any) -> bool:
    return isinstance(value, dict) and value.get("driver") == "zarr" and "kvstore" in value


def _open_zarr(
    directory: Path, name: str, layout: dict[str, Any], **options: Any
) -> tensorstore.TensorStore:
    """Open the array `name` within `directory`, so that reading a missing chunk raises.

    Orbax's own restore of an aggregated checkpoint would fill missing chunks with zeros.
    """
    kvstore: dict[str, Any] = {"driver": "file", "path": f"{directory.resolve()}/"}
    if (directory / "manifest.ocdbt").exists():
        kvstore = {"driver": "ocdbt", "base": kvstore}
    spec = {"driver": "zarr", "kvstore": kvstore, "path": name, "fill_missing_data_reads": False}
    return tensorstore.open(spec | layout, **options).result()


def _read_leaf(directory: Path, leaf: Any) -> np.ndarray:
    if isinstance(leaf, str):
        location, layout = leaf.removeprefix(_ORBAX_PLACEHOLDER), {}
    elif _is_zarr_spec(leaf):
        location = leaf["kvstore"].get("path") or leaf["path"]  # TensorStore < 0.1.14.
        layout = {field: leaf[field] for field in ("dtype", "metadata") if field in leaf}
    else:
        return np.asarray(leaf)
    # Only the base name is used, so a checkpoint cannot select another driver or directory.
    name = Path(location).name
    # Copying often drops the hidden .zarray file, whose metadata a spec duplicates.
    assume_metadata = bool(layout) and not (directory / name / ".zarray").exists()
    try:
        store = _open_zarr(directory, name, layout, open=True, assume_metadata=assume_metadata)
        return store.read().result()
    except ValueError as error:
        raise ValueError(f"the array {name} has missing or corrupt files") from error


def _write_zarr(directory: Path, name: str, array: np.ndarray) -> dict[str, Any]:
    """Write `array` as a single chunk and return its TensorStore spec."""
    metadata = {
        "shape": list(array.shape),
        "chunks": list(array.shape),
        "compressor": {"id": "gzip", "level": 1},
    }
    layout = {"dtype": array.dtype.name, "metadata": metadata}
    _open_zarr(directory, name, layout, create=True).write(array).result()
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{name}/"}, **layout}
