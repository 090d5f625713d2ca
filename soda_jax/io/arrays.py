"""Named arrays in safetensors files, with large arrays in memory-mappable `.npy` files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from soda_jax.errors import SodaError, get_first_line
from soda_jax.io.filesystem import remove_path, write_atomically

MIN_MAPPED_BYTES = 2**25


def save_arrays(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    """Write `arrays` atomically to the safetensors file `path`."""
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(contiguous_arrays))


def save_tables(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` as `save_arrays` does, but store large ones so they can be memory-mapped.

    An array larger than `MIN_MAPPED_BYTES` goes to `<path without suffix>/<name>.npy`, and the
    safetensors file gets an empty placeholder entry `<name>.npy`.
    """
    table_directory = path.with_suffix("")
    remove_path(table_directory)
    entries = {}
    for name, array in arrays.items():
        if array.nbytes > MIN_MAPPED_BYTES and array.dtype.kind in "fiub":
            with write_atomically(table_directory / f"{name}.npy") as temporary_path:
                np.save(temporary_path, array)
            entries[f"{name}.npy"] = np.zeros(0)
        else:
            entries[name] = array
    save_arrays(path, entries)


def load_arrays(path: Path) -> dict[str, Any]:
    """Read a file from `save_arrays` or `save_tables`. Large tables are read-only memory maps."""
    try:
        arrays = load_file(path)
        for name in [name for name in arrays if name.endswith(".npy")]:
            del arrays[name]
            arrays[name.removesuffix(".npy")] = np.load(path.with_suffix("") / name, mmap_mode="r")
        return arrays
    except (OSError, ValueError, EOFError, SafetensorError) as error:
        raise SodaError(
            f"{path} is missing or corrupt ({get_first_line(error)}); restore it or write it again."
        ) from error
