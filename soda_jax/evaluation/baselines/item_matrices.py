"""Fits the item-item matrices of item-kNN and EASE, from a binary user-item matrix."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg, sparse

from soda_jax.data.transitions import keep_row_top_k
from soda_jax.evaluation.baselines.histories import split_rows
from soda_jax.evaluation.baselines.rankers import prune_rows

_ENTRIES_PER_BLOCK = 2**21


class KnnConfig(NamedTuple):
    neighbors: int
    shrinkage: float
    self_weight: float
    """Multiplies an item's similarity to itself, which recommends repeats."""


def _iterate_gram_blocks(
    interactions: sparse.csr_array, row_mask: Bool[np.ndarray, " item"] | None = None
) -> Iterator[tuple[slice, sparse.csr_array]]:
    """Yield row blocks of `X.T @ X`, the count of users with both items, for rows in `row_mask`."""
    users_by_item = interactions.T.tocsr()
    if row_mask is not None:
        users_by_item = sparse.diags_array(row_mask, dtype=np.float32).tocsr() @ users_by_item
    pair_counts = users_by_item @ np.diff(interactions.indptr).astype(np.float64)
    costs = np.minimum(pair_counts, interactions.shape[1]).astype(np.int64) + 1
    for rows in split_rows(costs, _ENTRIES_PER_BLOCK):
        yield rows, users_by_item[rows] @ interactions


def compute_similarities(
    interactions: sparse.csr_array,
    configs: Sequence[KnnConfig],
    tie_ranks: Int[np.ndarray, " item"],
    row_mask: Bool[np.ndarray, " item"] | None = None,
) -> list[sparse.csr_array]:
    """Return `S[a, b] = G[a, b] / (sqrt(G[a, a] * G[b, b]) + shrinkage)` for `G = X.T @ X`.

    There is one matrix for each of `configs`. A row keeps its `neighbors` largest entries, or none
    if it is outside `row_mask`.
    """
    norms = np.sqrt(interactions.sum(axis=0, dtype=np.float64))
    blocks: list[list[sparse.csr_array]] = [[] for _ in configs]
    for rows, gram in _iterate_gram_blocks(interactions, row_mask):
        sources = np.repeat(np.arange(rows.start, rows.stop), np.diff(gram.indptr))
        norm_products = norms[sources] * norms[gram.indices]
        diagonal = np.flatnonzero(sources == gram.indices)
        for matrix_blocks, (neighbors, shrinkage, self_weight) in zip(blocks, configs, strict=True):
            values = gram.data / (norm_products + shrinkage)
            values[diagonal] *= self_weight
            block = sparse.csr_array((values, gram.indices, gram.indptr), gram.shape)
            matrix_blocks.append(keep_row_top_k(prune_rows(block, neighbors), neighbors, tie_ranks))
    return [sparse.vstack(matrix_blocks, "csr") for matrix_blocks in blocks]


def iterate_ease_weights(
    interactions: sparse.csr_array, l2_penalties: Sequence[float]
) -> Iterator[Float[np.ndarray, "item item"]]:
    """Yield `B = I - P / diag(P)`, where `P = inv(X.T @ X + l2_penalty * I)` (Steck, 2019).

    That is the ridge regression of each item's column on all other columns.
    """
    gram = np.zeros((interactions.shape[1],) * 2, np.float32)
    for rows, block in _iterate_gram_blocks(interactions):
        block.toarray(out=gram[rows])
    for index, l2_penalty in enumerate(l2_penalties, 1):
        weights = gram if index == len(l2_penalties) else gram.copy()
        weights[np.diag_indices_from(weights)] += l2_penalty
        # The matrix is symmetric, and LAPACK overwrites only a column-major one.
        weights = linalg.inv(weights.T, overwrite_a=True, check_finite=False, assume_a="pos").T
        weights /= -weights.diagonal()
        np.fill_diagonal(weights, 0)
        yield weights
