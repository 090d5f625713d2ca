"""The digests that identify a dataset, and the log within it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from soda_jax.data.events import IS_TARGET, TIME
from soda_jax.data.strings import Strings
from soda_jax.io.blocks import iterate_row_blocks

if TYPE_CHECKING:
    from soda_jax.data.dataset import Dataset

# Runs store the fingerprint, so neither this order nor the dtypes may change.
_FINGERPRINT_DTYPES = {
    "lengths": "<i8",
    "events": "<i4",
    "vectors": "<f4",
    "codes": "<i4",
    "split_offsets": "<i8",
}


def _encode_strings(strings: Sequence[str]) -> Iterator[bytes]:
    """Yield the bytes of `json.dumps(list(strings))` in blocks."""
    yield b"["
    for index, block in enumerate(Strings(strings).iterate_blocks()):
        yield (", " * bool(index) + json.dumps(block)[1:-1]).encode()
    yield b"]"


def _encode_array(array: np.ndarray, dtype: str) -> Iterator[memoryview]:
    for rows in iterate_row_blocks(array):
        yield np.ascontiguousarray(array[rows], dtype).data


def compute_fingerprint(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    # The strings are hashed as one JSON list of four lists, without materializing it.
    for index, strings in enumerate(
        (dataset.item_ids, dataset.titles, dataset.texts, dataset.user_ids)
    ):
        digest.update(b", " if index else b"[")
        for block in _encode_strings(strings):
            digest.update(block)
    digest.update(b"]")
    for name, dtype in _FINGERPRINT_DTYPES.items():
        if (array := getattr(dataset, name)) is not None:
            for buffer in _encode_array(array, dtype):
                digest.update(buffer)
    for name, column in dataset.model_columns.items():
        digest.update(name.encode())
        for buffer in _encode_array(column, column.dtype.str):
            digest.update(buffer)
    return digest.hexdigest()


def compute_log_fingerprint(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for block in _encode_log(dataset):
        digest.update(block)
    return digest.hexdigest()


def _encode_log(dataset: Dataset) -> Iterator[bytes | memoryview]:
    """Yield an encoding of the log in which items are indexed by their first occurrence."""
    yield from _encode_strings(dataset.user_ids)
    yield from _encode_array(dataset.lengths, "<i8")
    yield from _encode_array(dataset.resolved_offsets, "<i8")
    for name in (TIME, IS_TARGET):
        if name in dataset.log.columns:
            yield from _encode_array(dataset.log.columns[name], "<i8")
    first_positions = np.full(len(dataset.item_ids), len(dataset.events))
    canonical_indices = np.empty(len(dataset.item_ids), "<i4")
    canonical_order, seen_count = [], 0
    for rows in iterate_row_blocks(dataset.events):
        items = dataset.events[rows]
        positions = np.arange(rows.start, rows.start + len(items))
        np.minimum.at(first_positions, items, positions)
        new_items = items[first_positions[items] == positions]
        canonical_indices[new_items] = seen_count + np.arange(len(new_items))
        canonical_order.append(new_items)
        seen_count += len(new_items)
        yield canonical_indices[items].data
    yield from _encode_strings(Strings(dataset.item_ids)[np.concatenate(canonical_order)])
