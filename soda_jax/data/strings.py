"""Arrow-backed string sequences, and the Parquet tables that store them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Int
lazy import pyarrow.compute as pc

_STRINGS_PER_BLOCK = 2**16


class Strings(Sequence[str]):
    """An immutable sequence in one Arrow buffer, which needs a fraction of a list's memory.

    >>> Strings(["a", "b", "c"])[np.array([2, 0])] == ["c", "a"]
    True
    """

    arrow: pa.Array

    def __init__(self, values: Any):
        values = values.arrow if isinstance(values, Strings) else values
        if isinstance(values, pa.ChunkedArray):
            values = values.cast(pa.large_string()).combine_chunks()
        elif not isinstance(values, pa.Array):
            values = pa.array(values, pa.large_string())
        self.arrow = values.cast(pa.large_string())

    def __len__(self) -> int:
        return len(self.arrow)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.ndarray):
            return Strings(self.arrow.take(index))
        selection = self.arrow[index]
        return Strings(selection) if isinstance(index, slice) else selection.as_py()

    def __add__(self, other: Sequence[str]) -> Strings:
        return Strings(pa.concat_arrays([self.arrow, Strings(other).arrow])) if len(other) else self

    def find_indices(self, values: Sequence[str]) -> Int[np.ndarray, " value"]:
        """Return the first index of each of `values`, or -1."""
        return np.array(pc.index_in(Strings(values).arrow, self.arrow).fill_null(-1))

    def iterate_blocks(self) -> Iterator[list[str]]:
        for start in range(0, len(self), _STRINGS_PER_BLOCK):
            block = self.arrow.slice(start, _STRINGS_PER_BLOCK)
            yield block.to_numpy(zero_copy_only=False).tolist()

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.iterate_blocks())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Strings | list) and self.arrow.equals(Strings(other).arrow)

    def __repr__(self) -> str:
        return f"Strings({list(self[:5])}, length={len(self):,})"


def read_table(path: Path) -> pa.Table:
    return pq.ParquetFile(path).read()


def write_table(path: Path, columns: Mapping[str, Any]) -> None:
    """Write a Parquet file. A `Sequence` is stored as strings; an array keeps its dtype."""
    arrays = {
        name: Strings(values).arrow if isinstance(values, Sequence) else values
        for name, values in columns.items()
    }
    pq.write_table(pa.table(arrays), path, store_schema=False)
