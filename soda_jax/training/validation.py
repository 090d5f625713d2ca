"""Scores a model on the validation targets, as it would recommend if training ended there."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from soda_jax.evaluation.cross_fitting import (
    append_target_candidates,
    cross_fit_mixers,
    gather_target_candidates,
)
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.mixer import MixerRecord
from soda_jax.retrieval.rescoring import Rescorer
from soda_jax.retrieval.scorers import Tables
from soda_jax.retrieval.searcher import Searcher, compact_rankings
from soda_jax.runtime.mesh import Mesh

_SELECTION_CUTOFF = 10


class ValidationResult(NamedTuple):
    """Only JSON values, so that the leader can broadcast it and a checkpoint can store it."""

    metrics: dict[str, float]
    """With seen items ranked."""
    exclude_seen: bool
    """Whether excluding seen items gives at least as high an NDCG@10."""
    mixers: list[MixerRecord] | None = None


class Recount(NamedTuple):
    """Further examples for the mixers, in which the counts are newer than the model."""

    tables: Tables
    """Of the scorers that do not read the model, with the earlier validation events."""
    rows: Int[np.ndarray, " row"]
    """The validation targets that are later than all of those events."""


@dataclasses.dataclass(frozen=True)
class Validator:
    held_out: HeldOutSet
    beam: int
    mesh: Mesh
    fit_rescorer: Callable[[Weights[SequenceModel], Catalogue], Rescorer | None]
    mixer_width: int = 0
    recount: Recount | None = None

    def score_model(self, model: Weights[SequenceModel], catalogue: Catalogue) -> ValidationResult:
        held_out, rescorer = self.held_out, self.fit_rescorer(model, catalogue)
        searcher = Searcher(model, catalogue, self.mesh, rescorer)
        if rescorer is None:
            return self._score_rankings(held_out.rank_items(searcher, self.beam, False))
        candidates, rows = gather_target_candidates(held_out, searcher, self.beam)
        if self.recount:
            tables, later_rows = self.recount
            searcher = Searcher(model, catalogue, self.mesh, rescorer.replace_tables(tables))
            further = searcher.gather_candidates(held_out.histories[later_rows], self.beam)
            candidates, rows = append_target_candidates(
                held_out, (candidates, rows), (further, later_rows)
            )
        mixers, rankings = cross_fit_mixers(
            held_out, candidates, rows, rescorer.mixers[0].weights, self.mixer_width
        )
        metrics, exclude_seen, _ = self._score_rankings(rankings)
        beam_metrics = held_out.score_rankings(candidates.items[: len(rankings), : self.beam])
        metrics |= {f"beam_{name}": value for name, value in beam_metrics.items()}
        return ValidationResult(metrics, exclude_seen, [mixer.to_json() for mixer in mixers])

    def _score_rankings(self, rankings: Int[np.ndarray, "target rank"]) -> ValidationResult:
        held_out, name = self.held_out, f"ndcg@{_SELECTION_CUTOFF}"
        metrics, unseen_mask = (
            held_out.score_rankings(rankings),
            ~held_out.histories.contains(rankings),
        )
        without_seen = compact_rankings(rankings, unseen_mask, _SELECTION_CUTOFF)
        return ValidationResult(
            metrics, held_out.score_rankings(without_seen)[name] >= metrics[name]
        )
