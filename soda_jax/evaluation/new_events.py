"""Scores a served model on events that it has not learned from, and fits a mixer to them."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import IS_TARGET
from soda_jax.data.splits import get_holdout
from soda_jax.evaluation.cross_fitting import create_labels, gather_target_candidates
from soda_jax.evaluation.held_out import MIN_TARGET_COUNT, MIN_USER_COUNT, HeldOutSet
from soda_jax.evaluation.statistics import estimate_mean
from soda_jax.inference.options import Options
from soda_jax.inference.recommender import Recommender
from soda_jax.io.filesystem import PathLike
from soda_jax.retrieval.mixer import Candidates, Mixer, fit_mixer, rank_candidates
from soda_jax.retrieval.searcher import compact_rankings

_MAX_TARGETS, _MIN_MIXER_TARGETS = 4096, 200


def select_new_targets(dataset: Dataset, new_mask: Bool[np.ndarray, " event"]) -> HeldOutSet:
    """Return the new events of every basket that has a history, each with all earlier events."""
    log = dataset.log
    user_mask = np.logical_or.reduceat(new_mask, log.starts)
    target_columns = {**log.columns, IS_TARGET: log.get_column(IS_TARGET) & new_mask}
    offsets = np.zeros((user_mask.sum(), 2), np.int64)
    targets = dataclasses.replace(log[user_mask], columns=target_columns)
    holdout = get_holdout(targets, offsets, "test")
    histories = dataclasses.replace(holdout.histories, columns=log.columns)
    return HeldOutSet(histories, holdout.targets, holdout.users, dataset.protocol)


def assess_new_events(
    run: PathLike, dataset: Dataset, new_mask: Bool[np.ndarray, " event"]
) -> tuple[dict[str, Any] | None, tuple[Mixer, ...]]:
    """Return the score and the next version's mixers; with too few targets, None and none.

    An item that `run` lacks is a miss. A mixer that is fitted to the targets replaces the oldest.
    """
    held_out = select_new_targets(dataset, new_mask).sample_targets(_MAX_TARGETS)
    if held_out.target_count < MIN_TARGET_COUNT or held_out.user_count < MIN_USER_COUNT:
        return None, ()
    recommender = Recommender(run)
    mixers = tuple(map(Mixer.from_json, recommender.directory.read_manifest().mixers))
    histories = held_out.histories.drop_items_from(len(recommender.item_ids))
    trained_count = recommender.searcher.item_count
    trained = held_out._replace(histories=histories.drop_items_from(trained_count))
    target_mask, rankings = trained.histories.lengths > 0, None
    if mixers and target_mask.sum() >= _MIN_MIXER_TARGETS:
        trained = trained.select_targets(target_mask)
        candidates, rows = gather_target_candidates(trained, recommender.searcher, recommender.beam)
        # Without added items, ranking the candidates saves compiling a search.
        if len(recommender.item_ids) == trained_count:
            items = _rank_targets(trained, candidates, mixers, recommender.exclude_seen)
            rankings = np.full((held_out.target_count, Options.k), -1)
            rankings[target_mask, : items.shape[1]] = items
        mixers = *mixers[1:], _fit_next_mixer(trained, candidates, rows, mixers)
    if rankings is None:
        rankings = recommender.rank_sequences(histories, Options()).items
    return _summarize_score(held_out, rankings, recommender.exclude_seen), mixers


def _rank_targets(
    held_out: HeldOutSet, candidates: Candidates, mixers: tuple[Mixer, ...], exclude_seen: bool
) -> Int[np.ndarray, "target rank"]:
    items = rank_candidates(Candidates(*(x[: held_out.target_count] for x in candidates)), *mixers)
    seen_mask = held_out.get_excluded_items(exclude_seen).contains(items)
    return compact_rankings(items, ~seen_mask, Options.k)


def _fit_next_mixer(
    held_out: HeldOutSet,
    candidates: Candidates,
    rows: Int[np.ndarray, " row"],
    mixers: tuple[Mixer, ...],
) -> Mixer:
    return fit_mixer(
        candidates,
        create_labels(held_out, candidates, rows),
        target_mask=np.ones(len(rows), bool),
        priors=np.mean([mixer.weights for mixer in mixers], axis=0),
        width=len(mixers[0].bias),
        rng=np.random.default_rng(0),
    )


def _summarize_score(
    held_out: HeldOutSet, rankings: Int[np.ndarray, "target rank"], exclude_seen: bool
) -> dict[str, Any]:
    by_user = held_out.score_users(rankings)
    ndcg, margin, _ = estimate_mean(by_user["ndcg@10"])
    return {
        "targets": held_out.target_count,
        "users": held_out.user_count,
        "exclude_seen": exclude_seen,
        "recall@10": float(by_user["recall@10"].mean()),
        "ndcg@10": ndcg,
        "ndcg@10_margin": margin or 0.0,
    }
