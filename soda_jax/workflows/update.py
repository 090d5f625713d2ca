"""Updates a finished run with new events and items, and rolls an update back."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from soda_jax.data.columns import Columns, ReadingOptions
from soda_jax.data.dataset import Dataset
from soda_jax.data.merging import merge_events, merge_items
from soda_jax.data.strings import Strings
from soda_jax.errors import require
from soda_jax.evaluation.drift import find_drift
from soda_jax.evaluation.new_events import assess_new_events
from soda_jax.inference.attributes import collect_attributes, find_attribute
from soda_jax.inference.item_id_map import ItemIdMap
from soda_jax.io.filesystem import PathLike
from soda_jax.runs.changes import CatalogueChanges, load_changes, save_changes
from soda_jax.runs.directory import RunDirectory, lock_finished_run
from soda_jax.runs.event_log import load_event_log
from soda_jax.runs.item_tables import load_items
from soda_jax.runs.metrics_log import SELECTION_METRIC, read_validations
from soda_jax.runs.versions import (
    list_served_updates,
    serve_new_version,
    serve_previous_version,
    write_version,
)
from soda_jax.workflows.new_items import extend_item_tables, extend_models
from soda_jax.workflows.version_training import VersionInputs, load_run_recipe, train_version
from soda_jax.workflows.withdrawals import change_withdrawals
lazy from soda_jax.data.readers.increments import read_increment  # A rollback needs no DuckDB.

logger = logging.getLogger(__name__)

# Fewer unknown items, and no known one, may be a small file instead of another log.
_MIN_UNRELATED_ITEM_COUNT = 20


def update(
    run: PathLike,
    interactions: Any = None,
    items: Any = None,
    vectors: Any = None,
    columns: Columns = Columns(),
    *,
    where: str | None = None,
    negative_events: Sequence[str] | None = None,
    min_rating: float | None = None,
    withdraw: Sequence[str] = (),
    restore: Sequence[str] = (),
) -> dict[str, Any]:
    """Score the served model on new events, continue training it, and switch to the result.

    No item's semantic ID changes. Until the switch, which is atomic, the run serves as before.

    Args:
        run: The run directory.
        interactions: Events, as for `prepare`. Those that the run has already count once.
        items: New items, and new titles and attributes of known ones.
        vectors: The vectors of `items`, if the run was trained on given vectors.
        columns, where, negative_events, min_rating: As for `prepare`. By default, those of the
            latest `prepare` or `update`.
        withdraw, restore: As for `add_items`.

    Returns:
        The served `version` and the `previous_version`, which are equal if nothing was new; the
        counts of `events`, `duplicates`, `users` and `items` that were added or skipped; the
        previous version's `score` on the new events, or None if they are too few; and in `drift`,
        any reasons to train from nothing.

    Raises:
        SodaError: If an input is invalid, the run is unfinished or has lost its events, or another
            process is writing to it.
    """
    require(
        interactions is not None or items is not None or len(withdraw) or len(restore),
        "Give `interactions`, `items`, `withdraw` or `restore`; there is nothing to update with.",
    )
    require(
        items is not None or vectors is None,
        "`vectors` requires `items`, whose rows identify the vectors; provide both.",
    )
    with lock_finished_run(run) as root:
        previous, manifest = root.get_serving_run(), root.read_manifest()
        stored, changes = load_event_log(previous), load_changes(previous)
        options = ReadingOptions(columns, where, negative_events, min_rating)
        events, listed = read_increment(stored, interactions, items, vectors, options)
        dataset = _merge_catalogues(stored, changes, listed)
        _check_ids_overlap(dataset, events)
        dataset, new_mask = merge_events(dataset, events)
        id_map = ItemIdMap(dataset.item_ids, Strings(dataset.titles))
        change_withdrawals(changes, id_map, len(id_map), withdraw, restore)  # Rejects them early.

        record: dict[str, Any] = {
            "version": manifest.serving_version,
            "previous_version": manifest.serving_version,
            "events": int(new_mask.sum()),
            "duplicates": len(events.events) - int(new_mask.sum()),
            "users": len(dataset.user_ids) - len(stored.user_ids),
            "items": len(dataset.item_ids) - len(stored.item_ids),
            "score": None,
            "drift": [],
        }
        directory, is_changed = previous, new_mask.any() or _differ_in_items(dataset, stored)
        if is_changed:
            recipe, version = load_run_recipe(root), len(manifest.updates) + 1
            tables = extend_item_tables(previous, changes, dataset, listed)
            models = extend_models(previous, changes, tables, len(id_map))
            score, mixers = assess_new_events(str(root), dataset, new_mask)
            drift = _find_run_drift(root, score, dataset, new_mask)
            record |= {"version": version, "score": score, "drift": drift}
            with write_version(root, version) as temporary:
                inputs = VersionInputs(version, previous, recipe, dataset, new_mask, tables, models)
                train_version(temporary, inputs, mixers)
            directory = root.get_version(version)
        if len(withdraw) or len(restore):
            changes = load_changes(directory)
            changes = change_withdrawals(changes, id_map, len(id_map), withdraw, restore)
            root.claim_bucket()
            root.write_on_leader(lambda: save_changes(root, directory, changes))
        if is_changed:
            serve_new_version(root, record)
    return record


def _merge_catalogues(stored: Dataset, changes: CatalogueChanges, listed: Dataset) -> Dataset:
    dataset = dataclasses.replace(stored, attributes=collect_attributes(stored))
    for items in (changes, listed):
        attributes = {
            find_attribute(name, dataset.attributes) or name: values
            for name, values in items.attributes.items()
        }
        dataset = merge_items(dataset, items.item_ids, items.titles, attributes)
    return dataset


def _check_ids_overlap(dataset: Dataset, events: Dataset) -> None:
    item_ids = events.item_ids
    if len(item_ids) >= _MIN_UNRELATED_ITEM_COUNT:
        require(
            (Strings(dataset.item_ids).find_indices(item_ids) >= 0).any(),
            f"The run knows none of the {len(item_ids):,} items of `interactions`, such as "
            f"{item_ids[0]!r}; check that it has the same ids, or list the new items in `items`.",
        )


def _differ_in_items(dataset: Dataset, stored: Dataset) -> bool:
    attributes = collect_attributes(stored)
    return dataset.titles != stored.titles or dataset.attributes != attributes


def _find_run_drift(
    root: RunDirectory,
    score: dict[str, Any] | None,
    dataset: Dataset,
    new_mask: Bool[np.ndarray, " event"],
) -> list[str]:
    # Only a split by time makes the validation score comparable with those of updates.
    validations = read_validations(root.path) if dataset.protocol == "time" else []
    scores = sorted(line[SELECTION_METRIC] for line in validations)[-1:]
    records = list_served_updates(root.read_manifest())
    scores += [record["score"]["ndcg@10"] for record in records if record["score"]]
    trained_counts = {
        "items": len(load_items(root).item_ids),
        "interactions": int(np.sum(~new_mask)) - sum(record["events"] for record in records),
    }
    return find_drift(score, scores, dataset, new_mask, trained_counts)


def rollback(run: PathLike) -> int:
    """Serve the version from before the latest update. Withdrawals stay in force.

    The run forgets that update's events and items, so a later update can be given them again.

    Args:
        run: The run directory.

    Returns:
        The version that the run now serves; 0 is the model that `train` wrote.

    Raises:
        SodaError: If there is no earlier version, or another process is writing to the run.
    """
    with lock_finished_run(run) as root:
        added_count = len(load_changes(root.get_serving_run()).item_ids)
        serve_previous_version(root)
        if added_count:
            logger.warning(
                "%s item(s) were added after that update; add them again.", f"{added_count:,}"
            )
        return root.read_manifest().serving_version
