"""Ranks items by popularity, or by the product of a history's weights and an item-item matrix."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from soda_jax.config.recipe import METRIC_CUTOFFS
from soda_jax.data.sequences import enumerate_groups
from soda_jax.data.transitions import sort_row_entries
from soda_jax.evaluation.baselines.histories import HistoryBatch, Recency
from soda_jax.retrieval.searcher import compact_rankings

RANK_COUNT = max(METRIC_CUTOFFS)
_MIN_BLAS_DENSITY = 1 / 16
_TIE_TOLERANCE = 1e-9

type Rankings = Int[np.ndarray, "history rank"]
"""`RANK_COUNT` distinct items for each history, padded with -1."""


class PopularityOrder:
    """All items by descending count, and then by index."""

    def __init__(self, counts: Float[np.ndarray, " item"]):
        self.items = np.argsort(-counts, kind="stable").astype(np.int32)
        self.ranks = np.argsort(self.items)

    def rank_items(self, excluded_items: sparse.csr_array) -> Rankings:
        k, lengths = RANK_COUNT, np.diff(excluded_items.indptr)
        rows, ranks = enumerate_groups(lengths)[0], self.ranks[excluded_items.indices]
        keys = (rows << 32 | ranks)[ranks < k + lengths[rows]]
        rows, ranks = np.divmod(np.sort(keys), 1 << 32)
        # An excluded item with j eligible ones above it shifts every output from the j-th on.
        eligible_above = ranks - enumerate_groups(np.bincount(rows))[1]
        shifts = np.zeros((len(lengths), k + 1), np.int64)
        np.add.at(shifts, (rows, np.minimum(eligible_above, k)), 1)
        ranks = np.arange(k) + np.cumsum(shifts[:, :k], axis=1)
        return np.where(ranks < len(self.items), self.items.take(ranks, mode="clip"), -1)

    def fill_rankings(self, rankings: Rankings, excluded_items: sparse.csr_array) -> Rankings:
        """Replace the padding of `rankings` with popular items, in place."""
        rows = np.flatnonzero(rankings[:, -1] < 0)
        ranked, popular = rankings[rows], self.rank_items(excluded_items[rows])
        unranked_mask = (popular[:, :, None] != ranked[:, None, :]).all(axis=2)
        keep_mask = np.hstack([ranked >= 0, unranked_mask])
        rankings[rows] = compact_rankings(np.hstack([ranked, popular]), keep_mask, RANK_COUNT)
        return rankings


def prune_rows(matrix: sparse.csr_array, k: int) -> sparse.csr_array:
    """Drop the entries below each row's `k`-th largest, in linear time. Ties remain.

    >>> prune_rows(sparse.csr_array([[1.0, 3, 2, 2], [0, 0, 1, 0]]), 2).toarray().tolist()
    [[0.0, 3.0, 2.0, 2.0], [0.0, 0.0, 1.0, 0.0]]
    """
    lengths = np.diff(matrix.indptr)
    thresholds = np.full(len(lengths), -np.inf)
    buckets = np.frexp(lengths)[1] * (lengths > k)  # Padding at most doubles a bucket's size.
    for bucket in np.unique(buckets[buckets > 0]):
        rows = np.flatnonzero(buckets == bucket)
        entry_mask = np.arange(lengths[rows].max()) < lengths[rows, None]
        padded = np.full(entry_mask.shape, -np.inf, np.float32)
        padded[entry_mask] = matrix[rows].data
        padded.partition(-k)
        thresholds[rows] = padded[:, -k] - 1e-6 * np.abs(padded[:, -k]) - _TIE_TOLERANCE
    entries = np.flatnonzero(matrix.data >= np.repeat(thresholds, lengths))
    row_starts = np.searchsorted(entries, matrix.indptr).astype(matrix.indptr.dtype)
    return sparse.csr_array(
        (matrix.data[entries], matrix.indices[entries], row_starts), matrix.shape
    )


class SparseItemMatrix(NamedTuple):
    values: sparse.csr_array | None
    """None is the identity."""

    def compute_scores(self, weights: sparse.csr_array) -> sparse.csr_array:
        return weights if self.values is None else weights @ self.values

    def select_candidates(
        self, scores: sparse.csr_array, excluded_items: sparse.csr_array
    ) -> sparse.csr_array:
        if excluded_items.nnz:
            scores = scores - scores * excluded_items
        return prune_rows(scores, RANK_COUNT)


class DenseItemMatrix(NamedTuple):
    """A matrix over a subset of the catalogue. Only positive scores are candidates."""

    items: Int[np.ndarray, " member"]
    values: Float[np.ndarray, "member member"]

    def compute_scores(self, weights: sparse.csr_array) -> Float[np.ndarray, "history member"]:
        weights = weights[:, self.items].astype(self.values.dtype)
        is_dense = weights.nnz > _MIN_BLAS_DENSITY * np.prod(weights.shape)
        return (weights.toarray() if is_dense else weights) @ self.values

    def select_candidates(
        self, scores: Float[np.ndarray, "history member"], excluded_items: sparse.csr_array
    ) -> sparse.csr_array:
        excluded, index = excluded_items[:, self.items].nonzero(), -min(RANK_COUNT, len(self.items))
        partitioned = scores.copy()
        partitioned[excluded] = 0
        partitioned.partition(index)
        candidate_mask = scores >= np.maximum(partitioned[:, index, None], _TIE_TOLERANCE)
        candidate_mask[excluded] = False
        rows, members = np.divmod(np.flatnonzero(candidate_mask), len(self.items))
        values = scores[rows, members].astype(np.float64)
        return sparse.csr_array((values, (rows, self.items[members])), excluded_items.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Ranker:
    """Ranks by `weights @ matrix`. Popularity breaks ties and fills the remaining ranks."""

    popularity: PopularityOrder
    matrix: SparseItemMatrix | DenseItemMatrix | None = None
    recency: Recency = Recency()

    def rank_items(self, batch: HistoryBatch, exclusions: Iterable[bool]) -> list[Rankings]:
        """Return the rankings for each value of `exclude_seen` in `exclusions`."""
        excluded_sets = map(batch.get_excluded_items, exclusions)
        if self.matrix is None:
            return list(map(self.popularity.rank_items, excluded_sets))
        scores, results = self.matrix.compute_scores(batch.get_weights(self.recency)), []
        for excluded_items in excluded_sets:
            candidates = self.matrix.select_candidates(scores, excluded_items)
            entries, ranks = sort_row_entries(candidates, tie_ranks=self.popularity.ranks)
            rank_mask = np.arange(RANK_COUNT) < np.diff(candidates.indptr)[:, None]
            rankings = np.full(rank_mask.shape, -1, np.int32)
            rankings[rank_mask] = candidates.indices[entries[ranks < RANK_COUNT]]
            results.append(self.popularity.fill_rankings(rankings, excluded_items))
        return results
