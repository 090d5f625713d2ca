"""Exact nearest neighbors by cosine similarity, in bounded memory."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from soda_jax.io.blocks import iterate_row_blocks
from soda_jax.kernels.reductions import normalize_l2

_QUERY_BATCH_SIZE = 256


class Neighbors(NamedTuple):
    """Item indices and their cosine similarities per query, in descending order of similarity."""

    items: Int[np.ndarray, "query rank"]
    cosines: Float[np.ndarray, "query rank"]

    @classmethod
    def create_empty(cls, query_count: int, neighbor_count: int) -> Neighbors:
        """Create placeholders with a similarity of -inf."""
        shape = query_count, neighbor_count
        return cls(np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32))


def find_nearest_neighbors(
    queries: Float[np.ndarray, "query dim"],
    table: Float[np.ndarray, "item dim"],
    initial_neighbors: Neighbors,
    first_item: int = 0,
    excluded_items: Int[np.ndarray, " query"] | None = None,
) -> Neighbors:
    """Merge the nearest rows of `table` into a copy of `initial_neighbors`.

    Row `i` of `table` has the item index `first_item + i`.
    `excluded_items` is one excluded item per query.

    >>> table, empty = np.array([[1.0, 0], [0, 1], [3, 1]]), Neighbors.create_empty(1, 2)
    >>> find_nearest_neighbors(table[:1], table, empty, excluded_items=np.array([0])).items.tolist()
    [[2, 1]]
    """
    queries = normalize_l2(queries.astype(np.float32))
    items, cosines = (array.copy() for array in initial_neighbors)
    neighbor_count = items.shape[1]
    for rows in iterate_row_blocks(table):
        unit_vectors = normalize_l2(np.asarray(table[rows], np.float32))
        block_items = first_item + rows.start + np.arange(len(unit_vectors), dtype=np.int32)
        pivot = max(len(unit_vectors) - neighbor_count, 0)
        for start in range(0, len(queries), _QUERY_BATCH_SIZE):
            batch = slice(start, start + _QUERY_BATCH_SIZE)
            similarities = queries[batch] @ unit_vectors.T
            if excluded_items is not None:
                similarities[excluded_items[batch, None] == block_items] = -np.inf
            top_indices = np.argpartition(similarities, pivot, axis=1)[:, -neighbor_count:]
            top_cosines = np.take_along_axis(similarities, top_indices, axis=1)
            merged_cosines = np.hstack([cosines[batch], top_cosines])
            merged_items = np.hstack([items[batch], block_items[top_indices]])
            order = np.argsort(-merged_cosines, axis=1, kind="stable")[:, :neighbor_count]
            items[batch] = np.take_along_axis(merged_items, order, axis=1)
            cosines[batch] = np.take_along_axis(merged_cosines, order, axis=1)
    return Neighbors(items, cosines)
