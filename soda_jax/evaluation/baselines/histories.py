"""Histories as sparse matrices, with each event weighted by its age."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from soda_jax.data.events import TICKS_PER_SECOND, TIME, mark_basket_starts
from soda_jax.data.sequences import Sequences

TICKS_PER_DAY = 86400 * TICKS_PER_SECOND
_MAX_HALF_LIVES = 100
_EVENTS_PER_BATCH, _HISTORIES_PER_BATCH = 2**17, 1024


class Recency(NamedTuple):
    """Weights an event by `0.5 ** (age / half_life)`, or by 1 if neither half-life is set."""

    half_life_baskets: float | None = None
    half_life_days: float | None = None
    max_baskets: int | None = None
    """Only this many latest baskets count."""

    def compute_weights(self, ages: Float[np.ndarray, " event"]) -> Float[np.ndarray, " event"]:
        """Convert `ages`, in the unit of the half-life, to weights that never underflow."""
        half_life = self.half_life_baskets or self.half_life_days or np.inf
        return np.exp2(-np.minimum(ages / half_life, _MAX_HALF_LIVES))


def compute_basket_ages(sequences: Sequences) -> Int[np.ndarray, " event"]:
    """Count the later baskets in each event's sequence. Without times, an event is a basket.

    >>> times = {TIME: np.array([1, 1, 2, 3, 3])}
    >>> log = Sequences.from_lengths(np.arange(5), np.array([3, 0, 2]), np.arange(3), times)
    >>> compute_basket_ages(log).tolist()
    [1, 1, 0, 0, 0]
    """
    baskets = np.cumsum(mark_basket_starts(sequences.lengths, sequences.get_column(TIME)))
    return _subtract_from_last(baskets, sequences.lengths)


def _subtract_from_last(
    values: Int[np.ndarray, " event"], lengths: Int[np.ndarray, " sequence"]
) -> Int[np.ndarray, " event"]:
    lengths = lengths[lengths > 0]
    return np.repeat(values[np.cumsum(lengths) - 1], lengths) - values


def build_item_matrix(
    sequences: Sequences, item_count: int, weights: Float[np.ndarray, " event"] | None = None
) -> sparse.csr_array:
    """Return the sum of `weights` by sequence and item; by default, 1 where the item occurs."""
    items, row_starts = sequences.items(), np.append(0, np.cumsum(sequences.lengths))
    index_dtype = sparse.get_index_dtype(maxval=max(len(items), item_count))
    values = np.ones(len(items), bool) if weights is None else weights
    matrix = sparse.csr_array(
        (values, items.astype(index_dtype), row_starts.astype(index_dtype)),
        (len(sequences), item_count),
    )
    matrix.sum_duplicates()
    return matrix


def split_rows(costs: Int[np.ndarray, " row"], max_cost: int) -> Iterator[slice]:
    """Yield consecutive slices whose costs, but for their last row's, sum to below `max_cost`.

    >>> [(rows.start, rows.stop) for rows in split_rows(np.array([1, 1, 1, 9, 1]), 2)]
    [(0, 2), (2, 4), (4, 5)]
    """
    starts = np.unique((np.cumsum(costs) - costs) // max_cost, return_index=True)[1]
    return itertools.starmap(slice, itertools.pairwise([*starts.tolist(), len(costs)]))


class HistoryBatch:
    """A bounded number of histories, with the matrices that all baselines share."""

    def __init__(self, histories: Sequences, item_count: int):
        self._histories, self._item_count = histories, item_count
        self._weights: dict[Recency, sparse.csr_array] = {}

    @classmethod
    def split_histories(cls, histories: Sequences, item_count: int) -> Iterator[HistoryBatch]:
        costs = np.maximum(histories.lengths, _EVENTS_PER_BATCH // _HISTORIES_PER_BATCH)
        return (cls(histories[rows], item_count) for rows in split_rows(costs, _EVENTS_PER_BATCH))

    @cached_property
    def _seen_items(self) -> sparse.csr_array:
        return build_item_matrix(self._histories, self._item_count)

    def get_excluded_items(self, exclude_seen: bool) -> sparse.csr_array:
        shape = len(self._histories), self._item_count
        return self._seen_items if exclude_seen else sparse.csr_array(shape, dtype=bool)

    @cached_property
    def _positives(self) -> Sequences:
        return self._histories.drop_negative_feedback()

    @cached_property
    def _basket_ages(self) -> Int[np.ndarray, " event"]:
        return compute_basket_ages(self._positives)

    def get_weights(self, recency: Recency) -> sparse.csr_array:
        """Return each history's weight of each item. Negative feedback has none."""
        if recency not in self._weights:
            events, ages = self._positives, self._basket_ages
            if recency.max_baskets:
                keep_mask = ages < recency.max_baskets
                events, ages = events.select_events(keep_mask), ages[keep_mask]
            if recency.half_life_days:
                # Ages at the request differ by a constant per row, which changes no ranking.
                ages = _subtract_from_last(events.get_column(TIME), events.lengths) / TICKS_PER_DAY
            weights = recency.compute_weights(ages)
            self._weights[recency] = build_item_matrix(events, self._item_count, weights)
        return self._weights[recency]
