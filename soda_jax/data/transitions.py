"""Counts of items that follow one another, in time that is linear in the events."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int
from scipy import sparse

from soda_jax.data.events import TIME
from soda_jax.data.sequences import Sequences, enumerate_groups

WINDOW = 5
FORWARD_GAPS = range(1, WINDOW + 1)
_ENTRIES_PER_BLOCK = 2**17


def iterate_transition_counts(
    log: Sequences,
    item_count: int,
    dtype: type[np.floating] = np.float32,
    gaps: Sequence[int] = FORWARD_GAPS,
    within_baskets: bool = False,
) -> Iterator[sparse.csr_array]:
    """Yield row blocks of `C[a, b] = sum(1 / |gap|)`, over each `b` that is `gap` events after `a`.

    Unless `within_baskets`, gaps count from the end of `a`'s basket. Negative feedback is ignored.
    Duplicate entries are not summed.
    """
    log = log.drop_negative_feedback()
    users = np.repeat(np.arange(len(log), dtype=np.int32), log.lengths)
    users, events = (np.pad(array, WINDOW, constant_values=-1) for array in (users, log.items()))
    indices = np.arange(WINDOW, len(events) - WINDOW, dtype=np.int32)
    origins = indices
    if TIME in log.columns and not within_baskets:
        start_mask = log.get_basket_positions() == 0
        origins = indices[np.roll(start_mask, -1)][np.cumsum(start_mask) - 1]
    events_by_item = sparse.csr_array(
        (np.ones(len(indices), bool), (events[indices], indices)), (item_count, len(events))
    )
    cost = events_by_item.indptr + np.arange(item_count + 1)
    edges = np.unique([*np.searchsorted(cost, range(0, cost[-1], _ENTRIES_PER_BLOCK)), item_count])
    offsets, weights = np.array(gaps, np.int32), 1 / np.abs(gaps).astype(dtype)
    for start, end in itertools.pairwise(edges):
        bounds = events_by_item.indptr[start : end + 1]
        sources = origins[events_by_item.indices[bounds[0] : bounds[-1], None] - WINDOW]
        user_mask = users[sources + offsets] == users[sources]
        row_ends = np.append(0, np.cumsum(user_mask.sum(axis=1)))[bounds - bounds[0]]
        values = np.broadcast_to(weights, user_mask.shape)[user_mask]
        columns = events[sources + offsets][user_mask]
        yield sparse.csr_array(
            (values, columns, row_ends.astype(np.int32)), (end - start, item_count)
        )


def compute_transition_scores(
    log: Sequences,
    item_count: int,
    dtype: type[np.floating] = np.float32,
    *,
    within_baskets: bool = False,
    normalize: bool = False,
    max_successors: int | None = None,
    tie_ranks: Int[np.ndarray, " item"] | None = None,
) -> sparse.csr_array:
    """Return the forward transition counts, truncated to `max_successors` per row.

    `normalize` divides each row by `sqrt(1 + its sum)`. `tie_ranks` is as in `keep_row_top_k`.
    """
    blocks = []
    for counts in iterate_transition_counts(log, item_count, dtype, FORWARD_GAPS, within_baskets):
        counts.sum_duplicates()
        if normalize:
            counts.data *= np.repeat((counts.sum(axis=1) + 1) ** -0.5, np.diff(counts.indptr))
        blocks.append(
            keep_row_top_k(counts, max_successors, tie_ranks) if max_successors else counts
        )
    return sparse.vstack(blocks, "csr")


def sort_row_entries(
    matrix: sparse.csr_array,
    min_length: int = 0,
    tie_ranks: Int[np.ndarray, " column"] | None = None,
) -> tuple[Int[np.ndarray, " entry"], Int[np.ndarray, " entry"]]:
    """Sort each row of at least `min_length` entries by descending value.

    Returns indices into `matrix.data`, and each one's rank in its row. Ties go to the column with
    the lower `tie_ranks`, or else to the entry that is stored first.
    """
    lengths = np.diff(matrix.indptr)
    entries = np.flatnonzero(np.repeat(lengths >= min_length, lengths))
    rows, ranks = enumerate_groups(lengths[lengths >= min_length])
    keys = [-matrix.data[entries], rows]
    if tie_ranks is not None:  # Rounding keeps the order of summation from breaking a tie.
        keys = [tie_ranks[matrix.indices[entries]], keys[0].round(9), rows]
    return entries[np.lexsort(keys)], ranks


def keep_row_top_k(
    matrix: sparse.csr_array, k: int, tie_ranks: Int[np.ndarray, " column"] | None = None
) -> sparse.csr_array:
    """Keep each row's `k` largest entries. Ties are as in `sort_row_entries`."""
    entries, ranks = sort_row_entries(matrix, k + 1, tie_ranks)
    truncated = matrix.copy()
    truncated.data[entries[ranks >= k]] = 0
    truncated.eliminate_zeros()
    return truncated
