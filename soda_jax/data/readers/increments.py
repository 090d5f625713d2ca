"""Reads the events and items that follow a dataset, with the options that it was read with."""

import contextlib
import dataclasses
import logging
from typing import Any

import numpy as np

from soda_jax.data.columns import Columns, ReadingOptions
from soda_jax.data.dataset import Dataset
from soda_jax.data.events import IS_TARGET, RATING, TIME, TYPE
from soda_jax.data.readers.catalogue import ItemTable, build_log_catalogue, read_items
from soda_jax.data.readers.catalogue_schema import LogItems
from soda_jax.data.readers.feedback import build_event_columns
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.interactions import Interactions, read_interactions
from soda_jax.data.readers.prepare import build_catalogue_dataset
from soda_jax.data.readers.sources import TableLike, resolve_catalogue_source, resolve_sources
from soda_jax.data.readers.times import UnparseableTimeError
from soda_jax.data.strings import Strings
from soda_jax.errors import require

logger = logging.getLogger(__name__)

_ITEM_FIELDS = "text", "title", "attributes", "item_key"


def read_increment(
    dataset: Dataset,
    interactions: TableLike | None,
    items: TableLike | None,
    vectors: Any,
    overrides: ReadingOptions,
) -> tuple[Dataset, Dataset]:
    """Return the events, without a split, and the items that the files describe.

    The fields of `overrides` that are not None replace those of `dataset.reading`.
    """
    events = listed = build_catalogue_dataset(ItemTable.from_ids([]))
    # A dataset of an earlier format shows only whether the defaults marked negative feedback.
    uses_defaults = dataset.protocol != "last_item" or IS_TARGET in dataset.event_columns
    stored = dataset.reading or ReadingOptions(uses_defaults=uses_defaults)
    with contextlib.ExitStack() as stack:
        source, catalogue_source, is_bundled = None, None, False
        if interactions is not None:
            sources = resolve_sources(interactions, items, stack)
            source, catalogue_source = sources.log, sources.catalogue
            is_bundled = sources.is_catalogue_bundled
        elif items is not None:
            catalogue_source = resolve_catalogue_source(items, stack)
        if bool(catalogue_source) == stored.has_catalogue:
            reading = options = _override_options(stored, overrides)
        else:  # The stored names of item columns are those of the other file.
            columns = dataclasses.replace(stored.columns, **dict.fromkeys(_ITEM_FIELDS))
            options = _override_options(dataclasses.replace(stored, columns=columns), overrides)
            item_columns = {name: getattr(stored.columns, name) for name in _ITEM_FIELDS}
            columns = dataclasses.replace(options.columns, **item_columns)
            reading = dataclasses.replace(options, columns=columns)

        item_ids, item_column = Strings(dataset.item_ids), options.columns.item or ""
        if source:
            log = _read_log(source, options, bool(catalogue_source))
            events = _build_events(dataset, source, log, options, overrides)
            item_column = log.column_names["item"]
            item_ids += log.item_ids[np.flatnonzero(item_ids.find_indices(log.item_ids) < 0)]
            if log.item_table is not None:
                table = build_log_catalogue(source, log.item_table, options.columns)
                listed = build_catalogue_dataset(table)
        if catalogue_source:
            log_items = LogItems(item_column, item_ids, is_bundled)
            table = read_items(catalogue_source, options.columns, vectors, log_items)
            listed = build_catalogue_dataset(table)
    return dataclasses.replace(events, reading=reading), listed


def _override_options(stored: ReadingOptions, overrides: ReadingOptions) -> ReadingOptions:
    def select_given(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value is not None}

    columns = Columns(**vars(stored.columns) | select_given(vars(overrides.columns)))
    names = "where", "negative_events", "min_rating"
    fields = select_given({name: getattr(overrides, name) for name in names})
    return dataclasses.replace(stored, columns=columns, **fields)


def _read_log(source: Source, options: ReadingOptions, has_catalogue: bool) -> Interactions:
    columns = options.columns
    if options.where:
        logger.info("Reading the rows where %s; `where` replaces that condition.", options.where)
    if options.date_format and not columns.time_format:
        with contextlib.suppress(UnparseableTimeError):
            dated_columns = dataclasses.replace(columns, time_format=options.date_format)
            return read_interactions(source, dated_columns, None, options.where, has_catalogue)
    return read_interactions(source, columns, None, options.where, has_catalogue)


def _build_events(
    dataset: Dataset,
    source: Source,
    log: Interactions,
    options: ReadingOptions,
    overrides: ReadingOptions,
) -> Dataset:
    for name, field in ((TIME, "time"), (TYPE, "event")):
        require(
            name in log.columns or name not in dataset.event_columns,
            f"The run's events have a {name}, by which duplicates are recognized, but {source} has "
            f"no such column; add it, or name it with `columns.{field}`.",
        )
    if options.negative_events and overrides.negative_events is None:  # A day may have none.
        types = {name.casefold() for name in log.event_types}
        names = [name for name in options.negative_events if name.strip().casefold() in types]
        options = dataclasses.replace(options, negative_events=names)
    ratings = dataset.event_columns.get(RATING, np.zeros(0))
    return dataclasses.replace(
        build_catalogue_dataset(ItemTable.from_ids(log.item_ids)),
        user_ids=log.user_ids,
        lengths=np.bincount(log.users),
        events=log.items,
        event_columns=build_event_columns(log, options, ratings),
        event_types=log.event_types,
    )
