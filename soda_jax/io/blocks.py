"""Blockwise processing of large tables, which avoids a second full copy in memory."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

_VALUES_PER_BLOCK = 2**22


def release_mapped_pages(table: np.ndarray) -> None:
    """Drop the resident pages of a read-only memory map. They remain in the OS page cache."""
    if isinstance(table, np.memmap) and isinstance(table.base, mmap.mmap) and table.mode == "r":
        table.base.madvise(mmap.MADV_DONTNEED)


def iterate_row_blocks(table: np.ndarray) -> Iterator[slice]:
    """Yield row slices that cover `table` (one if it is empty), releasing mapped pages between."""
    rows_per_block = max(_VALUES_PER_BLOCK // max(table[:1].size, 1), 1)
    for start in range(0, max(len(table), 1), rows_per_block):
        yield slice(start, start + rows_per_block)
        release_mapped_pages(table)


def map_rows(function: Any, table: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Compute `function(table)` in blocks, for a row-wise `function`. `out` may be `table`.

    >>> map_rows(lambda rows: rows.sum(axis=1), np.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    for rows in iterate_row_blocks(table):
        block = function(np.asarray(table[rows]))
        out = np.empty((len(table), *block.shape[1:]), block.dtype) if out is None else out
        out[rows] = block
    assert out is not None
    return out


def subsample_rows(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` rows in their original order, sampled with a fixed seed."""
    if len(values) <= max_count:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), max_count, replace=False))]
