"""The ranking for an empty history."""

import functools
import logging
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.sequences import Sequences
from soda_jax.inference.eligibility import EligibleItems
from soda_jax.inference.stored_log import StoredLog
from soda_jax.retrieval.rescoring import Rescorer
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runs.item_tables import ItemTables
from soda_jax.runs.migrations import recover_item_counts

logger = logging.getLogger(__name__)

_PROBE_COUNT = 256


class PopularItems:
    def __init__(
        self,
        tables: ItemTables,
        rescorer: Rescorer | None,
        log: StoredLog,
        searcher: Searcher,
        beam: int,
        item_count: int,
    ):
        self._tables, self._log = tables, log
        self._scorer_tables = rescorer.tables if rescorer else {}
        self._searcher, self._beam = searcher, beam
        self._trained_count, self._item_count = searcher.item_count, item_count

    @functools.cached_property
    def log_p(self) -> Float[np.ndarray, " item"]:
        """Each item's smoothed log-frequency."""
        counts: Any = recover_item_counts(
            self._tables.counts,
            self._scorer_tables,
            self._log.get_training_events,
            self._trained_count,
        )
        counts = self._count_recommendations() if counts is None else counts
        if self._tables.recent_counts is not None:  # All-time counts only break ties.
            counts = self._tables.recent_counts + counts / (counts.max() + 1)
        counts = np.pad(counts, (0, self._item_count - self._trained_count)) + 1
        return np.log(counts / counts.sum())

    @functools.cached_property
    def _order(self) -> Int[np.ndarray, " rank"]:
        return np.argsort(-self.log_p, kind="stable")

    def _count_recommendations(self) -> Float[np.ndarray, " item"]:
        """Return each item's expected count after a sample of one-item histories."""
        logger.warning(
            "The run stores no item counts and its data is gone, so an empty history gets the "
            "items that the model recommends most."
        )
        probes = np.unique(np.linspace(0, self._trained_count - 1, _PROBE_COUNT, dtype=np.int32))
        histories = Sequences.from_lists(probes[:, None].tolist(), [""] * len(probes))
        items, scores = self._searcher.search(histories, self._beam)
        return np.bincount(items.clip(0).ravel(), np.exp(scores).ravel(), self._trained_count)

    def select_top(self, k: int, eligible: EligibleItems) -> Int[np.ndarray, " rank"]:
        """Scan only as much of the ranking as it takes to find `k` eligible items."""
        scanned_count = 4 * k
        while True:
            items = self._order[:scanned_count]
            items = items[eligible.contains(items)]
            if len(items) >= k or scanned_count >= self._item_count:
                return items[:k]
            scanned_count *= 4
