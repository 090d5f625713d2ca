"""Tunes every baseline on the validation split, and ranks held-out targets with the result."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences
from soda_jax.evaluation.baselines.grids import Grid, KnownEvents, Settings, create_grids
from soda_jax.evaluation.baselines.histories import HistoryBatch
from soda_jax.evaluation.baselines.rankers import Ranker, Rankings
from soda_jax.evaluation.held_out import EXCLUSIONS, MIN_TARGET_COUNT, HeldOutSet

MAX_TUNING_TARGETS, MAX_TUNING_EASE_ITEMS = 3000, 2048
_TUNING_METRIC = "ndcg@10"
_MAX_THREADS = 4


class BaselineResult(NamedTuple):
    rankings: Rankings
    settings: dict[str, float]
    """The tuned values."""


def rank_with_baselines(
    dataset: Dataset,
    split: str,
    histories: Sequences,
    fitted_users: Int[np.ndarray, " user"] | slice = slice(None),
) -> dict[str, dict[bool, BaselineResult]]:
    """Return each baseline's results for `histories`, which are of `split`, by `exclude_seen`.

    Settings are selected for each `exclude_seen` by validation NDCG@10, with fits on the training
    split. The selected ones are then fitted on the events that are known in `split`. Only the
    events of `fitted_users` count.
    """

    def get_known_events(split: str) -> KnownEvents:
        events = dataset.get_known_events(split)[fitted_users].drop_negative_feedback()
        return KnownEvents(events, len(dataset.item_ids))

    known = get_known_events("valid")
    grids = create_grids(known)
    validation = HeldOutSet.from_dataset(dataset, "valid", MAX_TUNING_TARGETS)
    choices = _tune_grids(grids, known, validation)

    known, rankers = get_known_events(split), {}
    requests: dict[Ranker, list[bool]] = {}
    for name, grid in grids.items():
        fitted = grid.fit_rankers(known, list(choices[name].values()))
        for exclude_seen, settings in choices[name].items():
            rankers[name, exclude_seen] = fitted[settings]
            requests.setdefault(fitted[settings], []).append(exclude_seen)
    rankings = rank_batches(requests, HistoryBatch.split_histories(histories, known.item_count))
    return {
        name: {
            exclude_seen: BaselineResult(
                rankings[rankers[name, exclude_seen], exclude_seen],
                settings.to_json() if grid.axes else {},
            )
            for exclude_seen, settings in choices[name].items()
        }
        for name, grid in grids.items()
    }


def rank_batches(
    requests: Mapping[Ranker, Sequence[bool]], batches: Iterable[HistoryBatch]
) -> dict[tuple[Ranker, bool], Rankings]:
    """Rank with each ranker for each of its values of `exclude_seen`, in one pass."""

    def rank_batch(batch: HistoryBatch) -> list[Rankings]:
        return [
            rankings
            for ranker, exclusions in requests.items()
            for rankings in ranker.rank_items(batch, exclusions)
        ]

    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        results = list(executor.map(rank_batch, batches, buffersize=thread_count))
    keys = [(ranker, value) for ranker, exclusions in requests.items() for value in exclusions]
    # Popping releases each batch's copy.
    return {key: np.concatenate([result.pop(0) for result in results]) for key in keys}


def _tune_grids(
    grids: Mapping[str, Grid], known: KnownEvents, validation: HeldOutSet
) -> dict[str, dict[bool, Settings]]:
    """Return each baseline's best settings by `exclude_seen`; with few targets, its defaults."""
    if validation.target_count < MIN_TARGET_COUNT:
        return {name: dict.fromkeys(EXCLUSIONS, grid.default) for name, grid in grids.items()}
    batches = list(HistoryBatch.split_histories(validation.histories, known.item_count))
    query_mask = validation.histories.count_items(known.item_count) > 0
    known = dataclasses.replace(known, max_ease_items=MAX_TUNING_EASE_ITEMS, query_mask=query_mask)
    return {name: _tune_grid(grid, known, validation, batches) for name, grid in grids.items()}


def _tune_grid(
    grid: Grid, known: KnownEvents, validation: HeldOutSet, batches: Sequence[HistoryBatch]
) -> dict[bool, Settings]:
    """Tune one axis at a time, with the others at their best values. The earliest wins a tie."""
    best = dict.fromkeys(EXCLUSIONS, grid.default)
    scores: dict[bool, dict[Settings, float]] = {exclude_seen: {} for exclude_seen in EXCLUSIONS}
    for field, values in grid.axes.items():
        variants = (point._replace(**{field: x}) for point in best.values() for x in values)
        points = [point for point in (*best.values(), *variants) if point not in scores[False]]
        rankers = grid.fit_rankers(known, points)
        rankings = rank_batches(dict.fromkeys(rankers.values(), EXCLUSIONS), batches)
        for exclude_seen, by_point in scores.items():
            for point, ranker in rankers.items():
                metrics = validation.score_rankings(rankings[ranker, exclude_seen])
                by_point[point] = metrics[_TUNING_METRIC]
            best[exclude_seen] = max(by_point, key=by_point.__getitem__)
    return best
