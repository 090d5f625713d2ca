"""Adds the scorers' candidates to the beam, and ranks all by mixing their features."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.gumbel import Sampling, perturb_scores
from soda_jax.kernels.matching import reduce_matches
from soda_jax.kernels.reductions import log_softmax, reduce_row_sum
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.beam_search import (
    SearchBatch,
    SearchIndex,
    SearchResults,
    decode_beams,
    map_exclusion_variants,
)
from soda_jax.retrieval.mixer import Candidates, Mixer, assign_folds
from soda_jax.retrieval.scorers import Query, Scorer, ScorerFitInputs, Tables
from soda_jax.runtime.compilation import copy_to_host


def fit_scorer_tables(scorers: Iterable[Scorer], inputs: ScorerFitInputs) -> Tables:
    """Return all the scorers' tables, under names such as `Successors.counts`."""
    return {
        f"{type(scorer).__name__}.{name}": table
        for scorer in scorers
        for name, table in copy_to_host(scorer.fit(inputs)).items()
    }


def fit_data_tables(scorers: Iterable[Scorer], inputs: ScorerFitInputs) -> Tables:
    """Return the tables of the scorers that do not read the model."""
    return fit_scorer_tables((scorer for scorer in scorers if not scorer.reads_model), inputs)


@struct.dataclass
class Rescorer:
    scorers: tuple[Scorer, ...] = struct.field(pytree_node=False)
    tables: Tables
    """Named as by `fit_scorer_tables`."""
    mixers: tuple[Mixer, ...]
    """One for each fold of the validation users, or just one. The score is their mean."""
    uses_folds: bool = struct.field(pytree_node=False, default=False)
    """Whether a user gets only the mixer that was fitted on other users, as on validation."""

    @classmethod
    def from_priors(cls, scorers: tuple[Scorer, ...], tables: Mapping[str, Any]) -> Rescorer:
        priors = [prior for scorer in scorers for prior in scorer.priors.values()]
        return cls(scorers, dict(tables), (Mixer.from_weights(priors),))

    def replace_tables(self, tables: Tables) -> Rescorer:
        return dataclasses.replace(self, tables=self.tables | tables)

    def compute_scores(
        self, candidates: Candidates, users: UInt32[Array, " user"]
    ) -> Float[Array, "user candidate"]:
        scores = jnp.stack([mixer.compute_scores(candidates) for mixer in self.mixers], axis=1)
        if not self.uses_folds or len(self.mixers) == 1:
            return jnp.mean(scores, axis=1)
        return jnp.take_along_axis(scores, assign_folds(users)[:, None, None], axis=1)[:, 0]

    def get_tables(self, scorer: Scorer) -> Tables:
        prefix = f"{type(scorer).__name__}."
        return {
            name.removeprefix(prefix): table
            for name, table in self.tables.items()
            if name.startswith(prefix)
        }


def gather_candidates(
    width: int,
    weights: Weights[SequenceModel],
    catalogue: Catalogue,
    trie: SearchIndex,
    rescorer: Rescorer,
    batch: SearchBatch,
) -> Candidates:
    """Return the beam's items, in beam order, followed by the scorers' proposals."""
    model = weights.to_module()
    context = model.backbone.encode_history(catalogue, batch.histories, Dropout(), True)
    return _decode_candidates(width, model, context, catalogue, trie, rescorer, batch)


def _decode_candidates(
    width: int,
    model: SequenceModel,
    context: Any,
    catalogue: Catalogue,
    trie: SearchIndex,
    rescorer: Rescorer,
    batch: SearchBatch,
) -> Candidates:
    beam, log_p, *_ = decode_beams(width, model.backbone, context, trie, None, batch)
    history, columns, times = jax.tree.map(
        jnp.asarray, (batch.seen_items, batch.seen_columns, batch.histories.times)
    )
    query = Query(model, context, catalogue, history, beam, log_p, columns, times[:, 0])
    scorers = [(scorer, rescorer.get_tables(scorer)) for scorer in rescorer.scorers]

    items = jnp.hstack([beam, *(scorer.propose(tables, query) for scorer, tables in scorers)])
    proposals = items[:, beam.shape[1] :]
    earlier_mask = jnp.tri(proposals.shape[1], items.shape[1], beam.shape[1] - 1, dtype=bool)
    duplicate_mask = earlier_mask & (proposals[..., None] == items[:, None])
    (exclusion_counts,) = reduce_matches(
        proposals, jnp.asarray(batch.excluded_items), [jnp.ones(1)]
    )
    removed_mask = (
        (exclusion_counts > 0)
        | ~trie.contains_items(proposals)
        | (reduce_row_sum(1.0 * duplicate_mask)[..., 0] > 0)
    )
    items = jnp.hstack([beam, jnp.where(removed_mask, -1, proposals)])

    values = []
    for scorer, tables in scorers:
        features = scorer.features(tables, query, items)
        values += [features[name] for name in scorer.priors]
    return Candidates(items, jnp.where(items[:, None] >= 0, jnp.stack(values, axis=1), 0))


def run_rescored_search(
    width: int,
    weights: Weights[SequenceModel],
    catalogue: Catalogue,
    trie: SearchIndex,
    rescorer: Rescorer,
    sampling: Sampling | None,
    variant_count: Int[Array, ""],
    batch: SearchBatch,
) -> SearchResults:
    """As `run_beam_search`, with log-probabilities and any sampling over the candidates."""
    model = weights.to_module()
    context = model.backbone.encode_history(catalogue, batch.histories, Dropout(), True)

    def rank_variant(variant: SearchBatch) -> SearchResults:
        candidates = _decode_candidates(width, model, context, catalogue, trie, rescorer, variant)
        items = candidates.items
        scores = rescorer.compute_scores(candidates, jnp.asarray(batch.histories.users)[:, 0])
        log_p = jnp.where(items >= 0, log_softmax(scores), -jnp.inf)
        perturbed = perturb_scores(log_p, items, batch.request_indices, sampling)
        sort_keys, indices = jax.lax.top_k(perturbed, width)
        candidate_counts = jnp.maximum(jnp.sum(items >= 0, axis=1, keepdims=True), 1)
        return SearchResults(
            jnp.take_along_axis(items, indices, 1),
            jnp.take_along_axis(log_p, indices, 1),
            sort_keys,
            jax.nn.logsumexp(scores, axis=1, keepdims=True),
            jnp.take_along_axis(candidates.features, indices[:, None], 2),
            jnp.sum(candidates.features, axis=2) / candidate_counts,
        )

    feature_count = len(rescorer.mixers[0].weights)
    return map_exclusion_variants(rank_variant, width, variant_count, batch, feature_count)
