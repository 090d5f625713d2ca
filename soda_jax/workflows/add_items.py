"""Adds items to a finished run, and withdraws or restores them. No model changes."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from soda_jax.data.columns import ATTRIBUTE_COLUMN_NAMES, Columns
from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.embeddings.neighbors import Neighbors, find_nearest_neighbors
from soda_jax.errors import SodaError, require
from soda_jax.inference.attributes import collect_attributes, concatenate_attributes, find_attribute
from soda_jax.inference.item_id_map import ItemIdMap
from soda_jax.io.filesystem import PathLike
from soda_jax.runs.changes import NEIGHBOR_COUNT, CatalogueChanges, load_changes, save_changes
from soda_jax.runs.directory import RunDirectory, lock_finished_run
from soda_jax.runs.event_log import load_event_log
from soda_jax.runs.item_tables import load_item_tables, load_items
from soda_jax.workflows.new_items import embed_new_items, read_content_source
from soda_jax.workflows.withdrawals import change_withdrawals
lazy from soda_jax.data.readers.prepare import prepare_items  # Withdrawing needs no DuckDB.

logger = logging.getLogger(__name__)


def add_items(
    run: PathLike,
    items: Any = None,
    vectors: Any = None,
    columns: Columns = Columns(),
    withdraw: Sequence[str] = (),
    restore: Sequence[str] = (),
) -> dict[str, int]:
    """Change a finished run's catalogue, atomically and without training.

    Args:
        run: The run directory.
        items: A catalogue, as for `prepare`. Items that the run knows stay as they are.
        vectors: The vectors of `items`, if the run was trained on given vectors.
        columns: Names of unusual columns of `items`. The attributes default to the run's.
        withdraw: Ids never to recommend.
        restore: Withdrawn ids to recommend again.

    Returns:
        The counts of items that were `added`, `withdrawn` and `restored`, and of those in `items`
        that were `known`.

    Raises:
        SodaError: If an id is unknown, or the run cannot embed the new items.
    """
    require(
        items is not None or (vectors is None and (len(withdraw) or len(restore))),
        "Give `items`, with `vectors` if the run was trained on some; or `withdraw`, or `restore`.",
    )
    with lock_finished_run(run) as root:
        directory = root.get_serving_run()
        trained_ids, titles, _ = load_items(directory)
        previous = changes = load_changes(directory)
        listed = None if items is None else _read_items(directory, items, vectors, columns)
        if listed:
            known_ids = {*trained_ids, *changes.item_ids}
            rows = np.flatnonzero([item not in known_ids for item in listed.item_ids])
            changes = _append_items(changes, directory, listed, rows) if len(rows) else changes

        id_map = ItemIdMap(trained_ids + changes.item_ids, titles + changes.titles)
        changes = change_withdrawals(changes, id_map, len(trained_ids), withdraw, restore)
        root.claim_bucket()
        root.write_on_leader(lambda: save_changes(root, directory, changes))
    added_count = len(changes.item_ids) - len(previous.item_ids)
    return {
        "added": added_count,
        "known": len(listed.item_ids) - added_count if listed else 0,
        "withdrawn": len(np.setdiff1d(changes.withdrawn, previous.withdrawn)),
        "restored": len(np.setdiff1d(previous.withdrawn, changes.withdrawn)),
    }


def _read_items(directory: RunDirectory, items: Any, vectors: Any, columns: Columns) -> Dataset:
    """Read a catalogue with the attributes that the run's trained items have."""
    names: list[str] = []
    with contextlib.suppress(SodaError):  # Without a log, no filter can read them.
        names = list(load_event_log(directory).attributes)
    if columns.attributes is not None or set(names) <= ATTRIBUTE_COLUMN_NAMES.keys():
        return prepare_items(items, vectors, columns)
    with contextlib.suppress(SodaError):  # Any error but a missing attribute recurs below.
        return prepare_items(items, vectors, dataclasses.replace(columns, attributes=tuple(names)))
    listed = prepare_items(items, vectors, columns)
    missing_names = [name for name in names if not find_attribute(name, listed.attributes)]
    if missing_names:
        logger.warning(
            "`items` lacks some of the run's attribute columns, so the new items get no value for "
            "%s; give all of those columns, or name the ones that it has in `columns.attributes`.",
            ", ".join(missing_names),
        )
    return listed


def _append_items(
    changes: CatalogueChanges,
    directory: RunDirectory,
    listed: Dataset,
    rows: Int[np.ndarray, " new"],
) -> CatalogueChanges:
    item_vectors = load_item_tables(directory).vectors
    source = item_vectors and read_content_source(directory)
    if item_vectors is None or source is None:
        raise SodaError(
            f"{directory} knows items only by their events, so it cannot embed new ones; "
            "give their events to `soda-jax update`, or train again with item text or vectors."
        )
    texts = list(Strings(listed.texts)[rows])
    if source and listed.vectors is None and "" in texts:
        item_id = listed.item_ids[int(rows[texts.index("")])]
        raise SodaError(f"The new item {item_id!r} has no text to embed; add some, or remove it.")
    vectors = embed_new_items(directory, item_vectors, source, listed, rows)
    trained = item_vectors.content
    no_neighbors = Neighbors.create_empty(len(rows), NEIGHBOR_COUNT)
    trained_neighbors = find_nearest_neighbors(vectors, trained, no_neighbors)
    added = np.vstack([changes.vectors, vectors]) if changes.item_ids else vectors
    new_items = len(trained) + np.arange(len(changes.item_ids), len(added))
    neighbors = find_nearest_neighbors(vectors, added, trained_neighbors, len(trained), new_items)
    new_attributes = {name: Strings(x)[rows] for name, x in collect_attributes(listed).items()}
    attributes = concatenate_attributes(
        changes.attributes, len(changes.item_ids), new_attributes, len(rows)
    )
    return changes._replace(
        attributes={name: list(values) for name, values in attributes.items()},
        item_ids=[*changes.item_ids, *Strings(listed.item_ids)[rows]],
        titles=[*changes.titles, *Strings(listed.titles)[rows]],
        vectors=added,
        neighbors=Neighbors(*map(np.vstack, zip(changes.neighbors, neighbors, strict=True))),
        substitutes=np.append(changes.substitutes, trained_neighbors.items[:, 0]),
    )
