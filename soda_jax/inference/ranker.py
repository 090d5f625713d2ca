"""Ranks the eligible trained and added items together, by their indices."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.sequences import Sequences
from soda_jax.inference.added_items import AddedItemRanker
from soda_jax.inference.eligibility import EligibleItems
from soda_jax.kernels.gumbel import Sampling
from soda_jax.retrieval.beam_search import SearchResults
from soda_jax.retrieval.searcher import Ranking, Searcher, SearchScope

WIDE_BEAM = 100


def select_beam_width(beam: int, k: int) -> int:
    """Every `k` from above `beam` up to `WIDE_BEAM` shares one compiled width."""
    return beam if k <= beam else max(k, WIDE_BEAM)


class RankRequest(NamedTuple):
    histories: Sequences
    """None is empty."""
    excluded_items: Sequences
    request_indices: Int[np.ndarray, " user"]
    """They select the sampling noise."""
    eligible: EligibleItems
    k: int
    sampling: Sampling | None = None
    needs_features: bool = False
    needs_offsets: bool = False


class RankedItems(NamedTuple):
    ranking: Ranking
    """Of at most `k` ranks."""
    trained: SearchResults
    """The search that the trained items of `ranking` come from."""
    offsets: Float[np.ndarray, "user 1"] | None = None
    """Adding them puts the scores on the scale of a search in which every item is eligible."""


class Ranker:
    def __init__(self, searcher: Searcher, added: AddedItemRanker | None, beam: int):
        self._searcher, self._added = searcher, added
        self._beam, self._trained_count = beam, searcher.item_count

    def rank_items(self, request: RankRequest) -> RankedItems:
        """Rank or draw the items of each history.

        An added item's score follows from its neighbors' in a ranking of all trained items. The
        eligible trained items are put on that ranking's scale before the two kinds are merged.
        Otherwise a restriction would remove the neighbors, and inflate the remaining items.
        """
        eligible, k, sampling = request.eligible, request.k, request.sampling
        added_mask = eligible.contains(np.arange(self._trained_count, len(eligible.mask)))
        if not (added_mask.any() or request.needs_offsets):
            drawn = self._search(request, eligible.scope, sampling)
            return RankedItems(Ranking(drawn.items[:, :k], drawn.scores[:, :k]), drawn)

        unrestricted = self._search(request, self._searcher.unrestricted_scope)
        ranked = self._replace_ineligible_rows(request, unrestricted)
        drawn = self._search(request, eligible.scope, sampling) if sampling else ranked
        offsets = drawn.log_normalizers - unrestricted.log_normalizers
        if not (self._added and added_mask.any()):
            return RankedItems(Ranking(drawn.items[:, :k], drawn.scores[:, :k]), drawn, offsets)

        ranked_scores = ranked.scores + (ranked.log_normalizers - unrestricted.log_normalizers)
        entries = self._added.score_added_items(
            Ranking(unrestricted.items, unrestricted.scores),
            None if ranked is unrestricted else Ranking(ranked.items, ranked_scores),
            request.histories,
            request.excluded_items,
            added_mask,
            k,
            self._beam,
        )
        added, added_keys = entries.select_top(k, request.request_indices, sampling)
        # Scores keep the scale of the eligible trained items, unless an added one would exceed 0.
        shifts = offsets.copy()
        np.maximum.at(shifts[:, 0], entries.users, entries.scores.clip(max=0).astype(np.float32))
        items = np.hstack([drawn.items, added.items])
        scores = np.hstack([drawn.scores + (offsets - shifts), added.scores - shifts])
        keys = np.hstack([drawn.sort_keys + offsets, added_keys])
        order = np.argsort(-keys, axis=1, kind="stable")[:, :k]
        ranking = Ranking(np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1))
        return RankedItems(ranking, drawn, shifts)

    def _search(
        self,
        request: RankRequest,
        scope: SearchScope,
        sampling: Sampling | None = None,
        rows: Int[np.ndarray, " row"] | slice = slice(None),
    ) -> SearchResults:
        histories, excluded_items = request.histories[rows], request.excluded_items[rows]
        if self._added:
            histories = self._added.substitute_added_items(histories)
            excluded_items = excluded_items.drop_items_from(self._trained_count)
        return self._searcher.search_with_details(
            histories,
            select_beam_width(self._beam, request.k),
            excluded_items,
            sampling=sampling,
            scope=scope,
            request_indices=request.request_indices[rows],
            omitted_fields=() if request.needs_features else ("features", "mean_features"),
        )

    def _replace_ineligible_rows(
        self, request: RankRequest, results: SearchResults
    ) -> SearchResults:
        """Search again only for users with an ineligible result: few, after a withdrawal."""
        if not request.eligible.is_restricted:
            return results
        ineligible_mask = (results.items >= 0) & ~request.eligible.contains(results.items)
        if not len(rows := np.flatnonzero(ineligible_mask.any(axis=1))):
            return results

        def replace_rows(array: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
            array = array.copy()
            array[rows] = new_rows
            return array

        restricted = self._search(request, request.eligible.scope, rows=rows)
        return jax.tree.map(replace_rows, results, restricted)
