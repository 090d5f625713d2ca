"""Reader for item vectors."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.io.blocks import map_rows


def convert_list_column(column: Any) -> Float[np.ndarray, "item dim"] | None:
    """Return a column as a matrix, if every value is a list of floats of one length."""
    try:
        lists = pa.chunked_array([column]) if isinstance(column, list) else column
        values, lengths = pc.list_flatten(lists), pc.unique(pc.list_value_length(lists))
    except pa.ArrowException:
        return None
    if len(lengths) != 1 or not lengths[0].as_py() or not pa.types.is_floating(values.type):
        return None
    return values.to_numpy().reshape(len(lists), -1)


def read_vectors(vectors: Any, item_count: int | None) -> Float[np.ndarray, "item dim"]:
    """Validate a matrix, or memory-map and validate a `.npy` file."""
    is_file = isinstance(vectors, str | Path)
    name = vectors if is_file else "`vectors`"
    try:
        matrix = np.lib.format.open_memmap(vectors, mode="r") if is_file else np.asarray(vectors)
    except (OSError, ValueError, EOFError) as error:
        raise SodaError(
            f"{name} is not a readable .npy array ({get_first_line(error)}); "
            "write it with numpy.save."
        ) from error
    require(
        matrix.ndim == 2 and matrix.size and matrix.dtype.kind in "fiu",
        f"{name} has dtype {matrix.dtype} and shape {matrix.shape}; "
        "provide a numeric matrix with one row per item.",
    )
    require(
        item_count in (None, len(matrix)),
        f"{name} has {len(matrix)} vectors for {item_count} items; provide one per row of `items`.",
    )
    with np.errstate(over="ignore"):
        finite_mask = map_rows(lambda rows: np.isfinite(np.float32(rows)).all(axis=1), matrix)
    require(
        finite_mask.all(),
        f"{name} has NaN or infinity in row {finite_mask.argmin()} (zero-based); fix that vector.",
    )
    return matrix
