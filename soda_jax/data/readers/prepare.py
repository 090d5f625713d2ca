"""Construction of a `Dataset` from an interaction log and a catalogue."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int

from soda_jax.data.columns import Columns, ReadingOptions
from soda_jax.data.dataset import Dataset
from soda_jax.data.events import RATING, TIME
from soda_jax.data.protocols import split_dataset
from soda_jax.data.readers.catalogue import ItemTable, build_log_catalogue, read_items
from soda_jax.data.readers.catalogue_schema import LogItems
from soda_jax.data.readers.feedback import build_event_columns
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.imported_ids import read_ids
from soda_jax.data.readers.interactions import Interactions, read_interactions
from soda_jax.data.readers.public_datasets import is_public_dataset
from soda_jax.data.readers.sources import (
    TableLike,
    resolve_catalogue_source,
    resolve_sources,
)
from soda_jax.data.readers.vectors import read_vectors
from soda_jax.data.sequences import enumerate_groups
from soda_jax.data.splits import find_time_boundaries, split_by_user
from soda_jax.errors import require
from soda_jax.io.filesystem import PathLike

logger = logging.getLogger(__name__)


def _compute_frequent_mask(
    values: Int[np.ndarray, " event"], min_count: int
) -> Bool[np.ndarray, " event"]:
    return (np.bincount(values) >= min_count)[values]


def _filter_k_core(log: Interactions, min_count: int) -> Interactions:
    """Return the largest subset of events whose users and items all have `min_count` or more."""
    while min_count > 1:
        mask = _compute_frequent_mask(log.users, min_count)
        mask &= _compute_frequent_mask(log.items, min_count)
        if mask.all():
            break
        log = log.select_events(mask)
    return log


def _join_catalogue(
    log: Interactions, catalogue: ItemTable, source: Source | None
) -> tuple[Interactions, ItemTable]:
    """Append the log's missing items to `catalogue`, and reindex the log to match it."""
    rows = catalogue.ids.find_indices(log.item_ids)
    missing_items = np.flatnonzero(rows < 0)
    if len(missing_items):
        if source:
            cause = (
                f"{source} lacks {len(missing_items):,} of the log's {len(rows):,} items, "
                f"such as {log.item_ids[missing_items[0]]!r}"
            )
            require(
                len(missing_items) < len(rows),
                f"{cause}; check that both files use the same ids, or set `columns.item_key`.",
            )
            require(
                catalogue.vectors is None,
                f"{cause}, so they have no vector; add them to `items` and `vectors`, "
                "or remove their events.",
            )
            logger.info(f"{cause}; they are included without text.")
        rows[missing_items] = len(catalogue.ids) + np.arange(len(missing_items))
        catalogue = catalogue.append_ids(log.item_ids[missing_items])
    return log._replace(items=rows[log.items], item_ids=catalogue.ids), catalogue


def _apply_min_count(
    full_log: Interactions, catalogue: ItemTable, min_count: int
) -> tuple[Interactions, ItemTable]:
    log = _filter_k_core(full_log, min_count)
    require(len(log.items), f"`min_count`={min_count} removes every interaction; lower it.")
    event_counts = np.bincount(log.items, minlength=len(log.item_ids))
    item_mask = event_counts >= min_count
    if len(log.items) == len(full_log.items) and item_mask.all():
        if unused_count := np.sum(event_counts == 0):
            logger.info(
                f"{unused_count:,} items have no interaction; they can still be recommended."
            )
        return log, catalogue
    user_count = np.count_nonzero(np.bincount(log.users))
    logger.info(
        f"`min_count`={min_count} dropped {len(log.user_ids) - user_count:,} users, "
        f"{np.sum(~item_mask):,} items and {len(full_log.items) - len(log.items):,} interactions."
    )
    items = (np.cumsum(item_mask, dtype=np.int32) - 1)[log.items]
    return log._replace(items=items), catalogue.take_rows(np.flatnonzero(item_mask))


def _check_boundaries(log: Interactions) -> None:
    if log.boundaries:
        earlier_counts = [np.sum(log.columns[TIME] < start) for start in log.boundaries]
        counts = np.diff([0, *earlier_counts, len(log.items)])
        require(
            counts.all(),
            f"The {('training', 'validation', 'test')[counts.argmin()]} period has no events; "
            "change `split_dates`.",
        )


def _mark_training_events(
    dataset: Dataset, log: Interactions, split: str | None
) -> Bool[np.ndarray, " event"]:
    """Mark the events that `split` does not hold out, before any is known to be negative."""
    if TIME in log.columns and split in (None, "time"):
        return log.columns[TIME] < (log.boundaries or find_time_boundaries(log.columns[TIME]))[0]
    offsets = split_by_user(dataset.log) if split == "user" else dataset.resolved_offsets
    users, positions = enumerate_groups(dataset.lengths)
    return positions < offsets[users, 0]


def prepare(
    interactions: TableLike,
    items: TableLike | None = None,
    vectors: Any = None,
    min_count: int = 0,
    columns: Columns = Columns(),
    ids: PathLike | None = None,
    split_dates: Sequence[str] | None = None,
    *,
    split: str | None = None,
    where: str | None = None,
    negative_events: Sequence[str] | None = None,
    min_rating: float | None = None,
) -> Dataset:
    """Read an interaction log and an optional catalogue into a dataset, and split it.

    Returns, negative quantities and low ratings stay in histories but are not targets. Under an
    explicit "last_item", that applies only to a column for which an option is given. What was
    read, skipped and dropped is logged at level INFO.

    Args:
        interactions: The log: a file, a directory or glob of parts, a public dataset name such as
            `"amazon2014:Beauty"`, or a pandas, Polars or Arrow table.
        items: The catalogue, as a path or a table. It replaces one bundled with `interactions`.
        vectors: A matrix or the path of a `.npy` file, with one row per row of `items`.
        min_count: Users and items with fewer events are removed repeatedly until none remain.
        columns: Names of the columns that are not detected automatically.
        ids: Path of semantic IDs to import: a LETTER index file or the output of `tokenize`.
        split_dates: The starts of the validation and test periods. By default each period has 10%
            of the events.
        split: "time", "last_item" (the papers' protocol) or "user". The default is "time" for a
            log with times, and "last_item" for a public dataset by name.
        where: A SQL condition on the log's columns; other rows are dropped.
        negative_events: The event types that are not targets. By default these are returns,
            refunds, cancellations, removals, dislikes and the like.
        min_rating: The lowest rating of a target. The default is the middle of the rating scale.

    Returns:
        The dataset, which `save` writes to a directory. Its catalogue is `items` in order,
        followed by the items that occur only in the log.

    Raises:
        SodaError: If an input is unreadable, ambiguous or inconsistent with another, or if no
            events remain.
    """
    require(
        items is not None or vectors is None,
        "`vectors` requires `items`, whose rows identify the vectors; provide both.",
    )
    require(
        min_rating is None or math.isfinite(min_rating),
        f"`min_rating` is {min_rating}; provide a finite number.",
    )
    if split is None and not split_dates and is_public_dataset(interactions):
        split = "last_item"
    catalogue = ItemTable.from_ids([])
    with contextlib.ExitStack() as stack:
        sources = resolve_sources(interactions, items, stack)
        require(
            sources.catalogue or not columns.item_key,
            "`columns.item_key` names a column of `items`; provide both.",
        )
        log = read_interactions(sources.log, columns, split_dates, where, bool(sources.catalogue))
        if sources.is_catalogue_bundled:
            logger.info("Using the bundled catalogue; items without interactions are dropped.")
        if sources.catalogue:
            log_items = LogItems(
                log.column_names["item"], log.item_ids, sources.is_catalogue_bundled
            )
            catalogue = read_items(sources.catalogue, columns, vectors, log_items)
        elif log.item_table is not None:
            catalogue = build_log_catalogue(sources.log, log.item_table, columns)
    log, catalogue = _apply_min_count(
        *_join_catalogue(log, catalogue, sources.catalogue), min_count
    )
    _check_boundaries(log)

    lengths = np.bincount(log.users)
    users = np.flatnonzero(lengths)
    dataset = dataclasses.replace(
        build_catalogue_dataset(catalogue),
        user_ids=log.user_ids[users],
        lengths=lengths[users],
        events=log.items,
        codes=read_ids(Path(ids), catalogue.ids) if ids else None,
        event_types=log.event_types,
    )
    reading = ReadingOptions(
        columns,
        where,
        negative_events,
        min_rating,
        uses_defaults=split != "last_item",
        has_catalogue=bool(sources.catalogue),
        date_format=log.date_format,
    )
    ratings = np.zeros(0)
    if RATING in log.columns:
        ratings = log.columns[RATING][_mark_training_events(dataset, log, split)]
    event_columns = build_event_columns(log, reading, ratings)
    dataset = dataclasses.replace(dataset, event_columns=event_columns, reading=reading)
    return split_dataset(dataset, split, log.boundaries)


def prepare_items(
    items: TableLike | None, vectors: Any = None, columns: Columns = Columns()
) -> Dataset:
    """Read a catalogue without a log. With only `vectors`, an item's id is its row index."""
    if items is None:
        require(vectors is not None, "There are no items; provide `items`, `vectors` or both.")
        matrix = read_vectors(vectors, None)
        catalogue = ItemTable.from_ids(pa.array(np.arange(len(matrix))))
        return build_catalogue_dataset(catalogue._replace(vectors=matrix))
    with contextlib.ExitStack() as stack:
        source = resolve_catalogue_source(items, stack)
        return build_catalogue_dataset(read_items(source, columns, vectors))


def build_catalogue_dataset(catalogue: ItemTable) -> Dataset:
    return Dataset(
        item_ids=catalogue.ids,
        titles=catalogue.titles,
        texts=catalogue.texts,
        user_ids=[],
        lengths=np.zeros(0, np.int64),
        events=np.zeros(0, np.int32),
        vectors=catalogue.vectors,
        categories=catalogue.categories,
        attributes=catalogue.attributes,
    )
