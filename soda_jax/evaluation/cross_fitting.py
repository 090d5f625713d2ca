"""Fits mixers to validation targets, so that no user is scored by one that was fitted on them."""

import jax
import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.events import TIME
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.retrieval.mixer import (
    FOLD_COUNT,
    Candidates,
    Mixer,
    assign_folds,
    fit_mixer,
    rank_candidates,
)
from soda_jax.retrieval.searcher import Searcher

_MAX_HITS, _MAX_UNTIMED_TARGETS = 10, 2048
_TARGETS_PER_CHUNK = 1024


type TargetCandidates = tuple[Candidates, Int[np.ndarray, " row"]]
"""Candidates, and each row's target."""


def gather_target_candidates(
    held_out: HeldOutSet, searcher: Searcher, beam: int
) -> TargetCandidates:
    """Return every target's candidates, and then those of some targets without their times."""
    histories, rows = held_out.histories, np.arange(held_out.target_count)
    gathered = searcher.gather_candidates(histories, beam), rows
    if TIME not in histories.columns:
        return gathered
    untimed_rows = rows[:: -(-len(rows) // _MAX_UNTIMED_TARGETS)]
    untimed = searcher.gather_candidates(histories[untimed_rows].hide_times(), beam)
    return append_target_candidates(held_out, gathered, (untimed, untimed_rows))


def append_target_candidates(
    held_out: HeldOutSet, gathered: TargetCandidates, further: TargetCandidates
) -> TargetCandidates:
    """Append the rows of `further` that have a target item; a mixer learns from no others."""
    candidates, rows = further
    hit_mask = held_out.targets[rows].contains(candidates.items).any(axis=1)
    return jax.tree.map(lambda x, y: np.concatenate([x, y[hit_mask]]), gathered, further)


def create_labels(
    held_out: HeldOutSet, candidates: Candidates, rows: Int[np.ndarray, " row"]
) -> Float[np.ndarray, "row candidate"]:
    users = held_out.user_indices
    # Metrics count every user equally. The square root goes halfway, for a lower variance.
    weights = np.bincount(users)[users] ** -0.5 / held_out.targets.lengths.clip(max=_MAX_HITS)
    return held_out.targets[rows].contains(candidates.items) * np.float32(weights[rows, None])


def cross_fit_mixers(
    held_out: HeldOutSet,
    candidates: Candidates,
    rows: Int[np.ndarray, " row"],
    priors: Float[np.ndarray, " feature"],
    width: int,
) -> tuple[list[Mixer], Int[np.ndarray, "target rank"]]:
    """Return each fold's mixer, which is fitted on the other users, and the rankings by those.

    `rows` holds the target of each row of `candidates`: first every target, then any further rows.
    """
    folds, labels = (
        assign_folds(held_out.histories.users),
        create_labels(held_out, candidates, rows),
    )
    mixers, rankings = [], np.empty_like(candidates.items[: len(folds)])
    for fold in range(FOLD_COUNT):
        rng = np.random.default_rng(fold)
        mixers.append(fit_mixer(candidates, labels, folds[rows] != fold, priors, width, rng))
        targets = np.flatnonzero(folds == fold)
        for chunk in np.array_split(targets, len(targets) // _TARGETS_PER_CHUNK + 1):
            fold_candidates = Candidates(candidates.items[chunk], candidates.features[chunk])
            rankings[chunk] = rank_candidates(fold_candidates, mixers[-1])
    return mixers, rankings
