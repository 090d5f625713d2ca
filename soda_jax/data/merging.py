"""Appends later items and events to a dataset. No index of a user, item or event type changes."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import (
    IS_TARGET,
    MISSING_VALUES,
    TIME,
    TYPE,
    find_basket_order,
    gather_column,
)
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.data.strings import Strings

_BYTES_PER_ITEM = 8


def _append_new_ids(
    known_ids: Sequence[str], ids: Sequence[str]
) -> tuple[Strings, Int[np.ndarray, " id"]]:
    """Return the union, and the index in it of each of the distinct `ids`."""
    known_ids, indices = Strings(known_ids), Strings(known_ids).find_indices(ids)
    new_rows = np.flatnonzero(indices < 0)
    indices[new_rows] = len(known_ids) + np.arange(len(new_rows))
    return known_ids + Strings(ids)[new_rows], indices


def merge_items(
    dataset: Dataset,
    item_ids: Sequence[str],
    titles: Sequence[str] = (),
    attributes: Mapping[str, Sequence[str]] = {},
) -> Dataset:
    """Append unknown items, and replace the given attributes and non-empty titles of known ones."""
    merged_ids, indices = _append_new_ids(dataset.item_ids, item_ids)

    def merge_column(
        column: Sequence[str], values: Sequence[str], rows: Int[np.ndarray, " row"]
    ) -> Strings:
        sources = np.minimum(np.arange(len(merged_ids)), len(column))
        sources[indices[rows]] = len(column) + 1 + rows
        return (Strings(column) + [""] + Strings(values))[sources]  # noqa: RUF005

    merged_attributes = {
        name: merge_column(
            dataset.attributes.get(name, ()),
            values := attributes.get(name, ()),
            np.arange(len(values)),
        )
        for name in {**dataset.attributes, **attributes}
    }
    return dataclasses.replace(
        dataset,
        item_ids=merged_ids,
        titles=merge_column(dataset.titles, titles, np.flatnonzero(list(map(bool, titles)))),
        texts=[""] * len(merged_ids),
        categories=None,
        attributes=merged_attributes,
    )


def _mark_timed_duplicates(stored: Sequences, given: Sequences) -> Bool[np.ndarray, " event"]:
    """Match events one to one by user, item, time and type."""
    times = given.get_column(TIME)
    stored = stored.select_events(stored.get_column(TIME) >= times.min())
    keys = np.hstack(
        [
            [*log.flatten_events(), log.get_column(TIME), log.get_column(TYPE)]
            for log in (stored, given)
        ]
    )
    order = np.lexsort(keys)  # It is stable, so a key's stored events come first.
    keys, stored_count = keys[:, order], len(order) - len(times)
    starts = np.flatnonzero(np.append(True, (keys[:, 1:] != keys[:, :-1]).any(axis=0)))
    groups, ranks = enumerate_groups(np.diff(starts, append=len(order)))
    duplicate_mask = np.empty(len(order), bool)
    duplicate_mask[order] = ranks < 2 * np.bincount(groups, order < stored_count)[groups]
    return duplicate_mask[stored_count:]


def _count_overlap(stored: bytes, given: bytes) -> int:
    """Return the length of the longest end of `stored` that `given` starts with."""
    start = stored.find(given[:_BYTES_PER_ITEM], max(len(stored) - len(given), 0))
    while start >= 0 and not given.startswith(memoryview(stored)[start:]):
        start = stored.find(given[:_BYTES_PER_ITEM], start + 1)
    return (len(stored) - start) // _BYTES_PER_ITEM if start >= 0 else 0


def _encode_sequences(log: Sequences) -> list[bytes]:
    """Precede each item by a marker that no index starts with, so that matches are aligned."""
    encoded = np.empty(log.lengths.sum(), [("marker", "S4"), ("item", ">i4")])
    encoded["marker"], encoded["item"] = b"\xff" * 4, log.items()
    return [part.tobytes() for part in np.split(encoded, np.cumsum(log.lengths)[:-1])]


def _mark_untimed_duplicates(stored: Sequences, given: Sequences) -> Bool[np.ndarray, " event"]:
    """Without times, only order tells a duplicate from a repeat: an export overlaps the last."""
    pairs = list(zip(_encode_sequences(stored), _encode_sequences(given), strict=True))
    users, positions = enumerate_groups(given.lengths)
    if all(given_bytes in stored_bytes for stored_bytes, given_bytes in pairs):  # An earlier file.
        return np.ones(len(users), bool)
    return positions < np.array([_count_overlap(*pair) for pair in pairs])[users]


def merge_events(dataset: Dataset, events: Dataset) -> tuple[Dataset, Bool[np.ndarray, " event"]]:
    """Add the `events` that `dataset` lacks, and mark them in the result, which holds none out."""
    dataset = merge_items(dataset, events.item_ids)
    user_ids, users = _append_new_ids(dataset.user_ids, events.user_ids)
    types, type_indices = _append_new_ids(dataset.event_types, events.event_types)
    items = Strings(dataset.item_ids).find_indices(events.item_ids)[events.events]
    event_indices = np.arange(len(items))
    # The models know only the columns that they were trained with.
    names = {*dataset.event_columns, *({IS_TARGET} & events.event_columns.keys())}
    columns = {name: gather_column(events.event_columns, name, event_indices) for name in names}
    if TYPE in columns:
        columns[TYPE] = np.array([*type_indices, -1], np.int32)[columns[TYPE]]
    lengths = np.pad(dataset.lengths, (0, len(user_ids) - len(dataset.user_ids)))
    stored = Sequences.from_lengths(dataset.events, lengths, lengths, dataset.event_columns)
    given = Sequences.from_lengths(items, events.lengths, users, columns)
    mark_duplicates = _mark_timed_duplicates if TIME in columns else _mark_untimed_duplicates
    if len(items):
        given = given.select_events(~mark_duplicates(stored[users], given))

    event_users = np.append(stored.flatten_events()[0], np.repeat(users, given.lengths))
    items, lengths = np.append(stored.events, given.events), np.bincount(event_users)
    columns = {
        name: np.append(stored.get_column(name), given.get_column(name))
        for name in MISSING_VALUES
        if name in names
    }
    order = np.lexsort([columns[TIME], event_users] if TIME in columns else [event_users])
    has_offsets = dataset.split_offsets is not None
    if has_offsets and TIME in columns:
        sorted_columns = {name: column[order] for name, column in columns.items()}
        order = order[find_basket_order(lengths, items[order], sorted_columns)]
    merged = dataclasses.replace(
        dataset,
        user_ids=user_ids,
        lengths=lengths,
        events=items[order].astype(np.int32),
        event_columns={name: column[order] for name, column in columns.items()},
        event_types=list(types) if TYPE in columns else [],
        split_offsets=np.column_stack([lengths, lengths]) if has_offsets else None,
        holds_out=False,
        reading=events.reading,
    )
    return merged, order >= len(stored.events)
