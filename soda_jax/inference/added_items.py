"""Ranks added items among the trained ones, by the generator and by their nearest neighbors."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.kernels.gumbel import Sampling, perturb_scores
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.layers.weights import Weights
from soda_jax.models.backbone import Backbone
from soda_jax.models.catalogue import Catalogue, Popularity
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.searcher import Ranking, Searcher
from soda_jax.runs.changes import CatalogueChanges
from soda_jax.runtime.mesh import Mesh

# Chosen on Beauty's validation split.
_NEIGHBOR_TEMPERATURE, _CANDIDATE_WEIGHT = 0.1, 2.0
_RECENCY_WEIGHTS = 0.3 * 0.5 ** np.arange(8)
# The weights of the generator's probability and of the neighbors' mean, with and without scorers.
# Without, the neighbors only order the items that the beam misses.
_WEIGHTS_WITH_SCORERS, _WEIGHTS_WITHOUT_SCORERS = (4.2, 0.85), (7.0, 1e-6)
_MIN_PROBABILITY = 1e-30
# The generator's search copies the item tables, and its cost grows with the largest prefix.
_MAX_CATALOGUE_SIZE, _MAX_ADDED_PER_PREFIX = 2**18, 48


def _compute_neighbor_weights(changes: CatalogueChanges, item_count: int) -> sparse.csr_array:
    """Return a softmax over each added item's neighbors among the first `item_count` items."""
    items, cosines = changes.neighbors
    weights = np.exp((cosines.astype(float) - cosines[:, :1]) / _NEIGHBOR_TEMPERATURE)
    weights *= items < item_count
    totals = weights.sum(axis=1, keepdims=True)
    return _to_sparse(items.clip(max=item_count - 1), weights / totals.clip(1e-30), item_count)


def extend_catalogue(
    backbone: Backbone, catalogue: Catalogue, changes: CatalogueChanges
) -> tuple[Catalogue, Int[np.ndarray, " member"]]:
    """Append the added items under their substitutes' prefixes. Also return those that fit."""
    assert catalogue.content is not None and catalogue.popularity and catalogue.siblings
    trained_count, ids = len(catalogue.ids), np.asarray(catalogue.ids)[changes.substitutes]
    _, groups, sizes = np.unique(ids[:, :-1], axis=0, return_inverse=True, return_counts=True)
    ranks = np.empty(len(ids), np.int32)
    ranks[np.argsort(groups, kind="stable")] = enumerate_groups(sizes)[1]
    fit_mask = ranks < _MAX_ADDED_PER_PREFIX
    ids[:, -1] = catalogue.siblings.code_count + ranks
    # An item that does not fit gets a prefix of its own, which no search follows.
    ids[~fit_mask] = 0
    ids[~fit_mask, 0] = backbone.sizes.codebook_size + np.arange(np.sum(~fit_mask))
    weights = _compute_neighbor_weights(changes, trained_count)
    unweighted = np.flatnonzero(weights.sum(axis=1) < 0.5)  # All neighbors are added items.
    entries = np.ones(len(unweighted)), (unweighted, changes.substitutes[unweighted])
    vectors = backbone.interpolate_items(
        catalogue, weights + sparse.csr_array(entries, weights.shape)
    )
    added_items = np.arange(trained_count, trained_count + len(ids), dtype=np.int32)
    extended = catalogue._replace(
        vectors=np.vstack([catalogue.vectors, vectors], dtype=catalogue.vectors.dtype),  # type: ignore[arg-type]
        content=np.vstack(
            [catalogue.content, normalize_l2(changes.vectors)], dtype=catalogue.content.dtype
        ),  # type: ignore[arg-type]
        popularity=Popularity.from_order(np.append(catalogue.popularity.items, added_items)),
    )
    return extended.replace_ids(np.vstack([catalogue.ids, ids])), added_items[fit_mask]


class AddedItemScores(NamedTuple):
    """The eligible added items that have a score, as entries that are sorted by user."""

    users: Int[np.ndarray, " entry"]
    items: Int[np.ndarray, " entry"]
    scores: Float[np.ndarray, " entry"]
    """Log-probabilities, on the scale of a search over all trained items."""

    def select_top(
        self, k: int, request_indices: Int[np.ndarray, " user"], sampling: Sampling | None
    ) -> tuple[Ranking, Float[np.ndarray, "user k"]]:
        """Rank or draw `k` items for each user. Also return their sort keys."""
        # Negative noise keys are independent of those of trained items and trie nodes.
        keys = perturb_scores(self.scores, ~self.items, request_indices[self.users], sampling)
        order, shape = np.lexsort([-keys, self.users]), (len(request_indices), k)
        users, ranks = enumerate_groups(np.bincount(self.users))
        top_mask = ranks < k
        top, cells = order[top_mask], (users[top_mask], ranks[top_mask])
        items = np.full(shape, -1, np.int32)
        scores, top_keys = np.full((2, *shape), -np.inf, np.float32)
        items[cells], scores[cells], top_keys[cells] = self.items[top], self.scores[top], keys[top]
        return Ranking(items, scores.clip(max=0)), top_keys


class AddedItemRanker:
    """An added item's probability is a weighted mean, over its neighbors, of their probability
    and of their recency in the user's history. A backbone that `scores_by_content` adds its own.

    Attributes:
        searcher: The generator's search over the added items alone, if it can score them.
    """

    def __init__(
        self,
        changes: CatalogueChanges,
        model: Weights[SequenceModel],
        catalogue: Catalogue,
        mesh: Mesh,
        has_scorers: bool,
    ):
        trained_count, added_count = len(catalogue.ids), len(changes.item_ids)
        self._trained_count, self._substitutes = trained_count, changes.substitutes
        self.searcher: Searcher | None = None
        backbone, scales = model.to_module().backbone, np.ones(added_count)
        if backbone.config.scores_by_content and trained_count <= _MAX_CATALOGUE_SIZE:
            extended, members = extend_catalogue(backbone, catalogue, changes)
            self.searcher = Searcher(model, extended, mesh, members=members)
            weights = _WEIGHTS_WITH_SCORERS if has_scorers else _WEIGHTS_WITHOUT_SCORERS
            self._generator_weight, scales[members - trained_count] = weights
        neighbor_weights = _compute_neighbor_weights(changes, trained_count + added_count)
        self._neighbor_weights = (neighbor_weights.T @ sparse.diags_array(scales)).tocsr()

    def substitute_added_items(self, histories: Sequences) -> Sequences:
        events = histories.events.copy()
        added_mask = events >= self._trained_count
        events[added_mask] = self._substitutes[events[added_mask] - self._trained_count]
        return dataclasses.replace(histories, events=events)

    def score_added_items(
        self,
        unrestricted: Ranking,
        restricted: Ranking | None,
        histories: Sequences,
        excluded_items: Sequences,
        eligible_mask: Bool[np.ndarray, " added"],
        k: int,
        beam: int,
    ) -> AddedItemScores:
        """Score at least `k` added items for each user, if that many are eligible.

        Args:
            unrestricted: The result of a search over all trained items. A neighbor counts even if
                it is not eligible itself.
            restricted: That of a search over the eligible ones, on the same scale. It adds
                neighbors that `unrestricted` is too short for.
        """
        item_count, added_count = self._neighbor_weights.shape
        probabilities = np.exp(unrestricted.scores.astype(float))
        neighbors = [unrestricted.items, histories.to_newest_first(len(_RECENCY_WEIGHTS))]
        weights = [
            _CANDIDATE_WEIGHT * probabilities,
            _RECENCY_WEIGHTS * probabilities.sum(1)[:, None],
        ]
        if restricted is not None:
            row_offsets = (item_count + 1) * np.arange(len(histories))[:, None]
            keys = np.sort(unrestricted.items + row_offsets, axis=None)
            restricted_keys = restricted.items + row_offsets
            known_mask = (
                keys.take(keys.searchsorted(restricted_keys), mode="clip") == restricted_keys
            )
            neighbors.append(np.where(known_mask, -1, restricted.items))
            weights.append(_CANDIDATE_WEIGHT * np.exp(restricted.scores.astype(float)))
        # One matrix, since adding two would allocate a value for every item of the catalogue.
        neighbor_scores = _to_sparse(np.hstack(neighbors), np.hstack(weights), item_count)
        users, excluded = excluded_items.find_distinct_pairs()
        added_mask = excluded >= self._trained_count
        users, excluded = users[added_mask], excluded[added_mask] - self._trained_count
        # Items at the minimum probability, in case fewer than k have a scored neighbor.
        eligible = np.flatnonzero(eligible_mask)[: k + np.bincount(users).max(initial=0)]
        fillers = np.tile(eligible, (len(histories), 1))
        scores = neighbor_scores @ self._neighbor_weights
        scores += _to_sparse(fillers, np.full(fillers.shape, _MIN_PROBABILITY), added_count)
        if self.searcher:
            allowed = np.flatnonzero(eligible_mask) + self._trained_count
            scope = None if eligible_mask.all() else self.searcher.create_scope(allowed)
            inputs = self.substitute_added_items(histories)
            items, log_p = self.searcher.search(inputs, beam, scope=scope)
            generated = self._generator_weight * np.exp(log_p.astype(float))
            scores += _to_sparse(items - self._trained_count, generated, added_count)
        scores.sort_indices()
        rows = np.repeat(np.arange(len(histories)), np.diff(scores.indptr))
        excluded_mask = np.isin(rows * added_count + scores.indices, users * added_count + excluded)
        entry_mask = eligible_mask[scores.indices] & ~excluded_mask & (scores.data > 0)
        items = scores.indices[entry_mask] + self._trained_count
        return AddedItemScores(rows[entry_mask], items, np.log(scores.data[entry_mask]))


def _to_sparse(
    columns: Int[np.ndarray, "row entry"], values: Float[np.ndarray, "row entry"], column_count: int
) -> sparse.csr_array:
    """A negative column is padding."""
    row_starts = np.arange(len(columns) + 1) * columns.shape[1]
    entries = (values * (columns >= 0)).ravel(), columns.clip(0).ravel(), row_starts
    return sparse.csr_array(entries, (len(columns), column_count))
