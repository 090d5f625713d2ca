"""Attributes a recommended item's score to history items, by removing each, and to scorers."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.sequences import Sequences
from soda_jax.inference.eligibility import EligibilityResolver
from soda_jax.inference.popular_items import PopularItems
from soda_jax.inference.ranker import RankedItems, Ranker, RankRequest
from soda_jax.inference.results import Explanation
from soda_jax.retrieval.beam_search import SearchResults
from soda_jax.retrieval.rescoring import Rescorer

_EXPLAINED_ITEM_COUNT = 8


def _sort_by_value(names: Iterable[str], values: Iterable[float]) -> dict[str, float]:
    return dict(sorted(zip(names, values, strict=True), key=lambda pair: -pair[1]))


class Explainer:
    """It runs only the searches that recommending does, so it needs no other compiled function."""

    def __init__(
        self,
        ranker: Ranker,
        resolver: EligibilityResolver,
        popular_items: PopularItems,
        rescorer: Rescorer | None,
        item_ids: Sequence[str],
    ):
        self._ranker, self._resolver, self._popular_items = ranker, resolver, popular_items
        self._rescorer, self._item_ids = rescorer, item_ids

    def explain_items(
        self, request: RankRequest, ranked: RankedItems, row: int
    ) -> list[Explanation]:
        """Explain one user's items. `request` must have had `needs_features`."""
        items = ranked.ranking.items[row]
        if not len(items := items[items >= 0]):
            return []
        history = request.histories[row : row + 1]
        sources = list(dict.fromkeys(history.items()[::-1].tolist()))[:_EXPLAINED_ITEM_COUNT]
        scores = self._score_without_sources(request, row, sources, items)
        source_ids = [self._item_ids[source] for source in sources]
        effects = (scores[-1] - scores[: len(sources)]).T.tolist()
        shares = self._attribute_to_scorers(ranked.trained, row)
        return [
            Explanation(_sort_by_value(source_ids, item_effects), shares.get(item, {}))
            for item, item_effects in zip(items.tolist(), effects, strict=True)
        ]

    def _score_without_sources(
        self, request: RankRequest, row: int, sources: list[int], items: Int[np.ndarray, " item"]
    ) -> Float[np.ndarray, "variant item"]:
        """Score `items` without each of `sources`, and in the remaining rows with all of them."""
        # A fixed count of variants needs one batch shape.
        removed = np.full(_EXPLAINED_ITEM_COUNT + 1, -1)
        removed[: len(sources)] = sources if len(sources) > 1 else -1
        rows = np.full(len(removed), row)
        copies: Sequences = request.histories[rows]
        variant_indices, events = copies.flatten_events()
        variants = RankRequest(
            copies.select_events(events != removed[variant_indices]),
            request.excluded_items[rows],
            rows,
            self._resolver.allow_items(items, self._resolver.available),
            request.k,
            needs_offsets=True,
        )
        (ranked_items, scores), _, offsets = self._ranker.rank_items(variants)
        # Every row has exactly `items`, in its own order.
        by_item = np.argsort(ranked_items[:, : len(items)], axis=1)
        scores = np.take_along_axis(scores + offsets, by_item, 1)[:, np.argsort(np.argsort(items))]
        if len(sources) == 1:  # The history without it is empty.
            scores[0] = self._popular_items.log_p[items]
        return scores

    def _attribute_to_scorers(
        self, results: SearchResults, row: int
    ) -> dict[int, dict[str, float]]:
        if self._rescorer is None:
            return {}
        scorers, mixers = self._rescorer.scorers, self._rescorer.mixers
        features, baseline = results.features[row], results.mean_features[row]
        by_feature = np.mean([mixer.attribute_scores(features, baseline) for mixer in mixers], 0)
        groups = np.split(by_feature, np.cumsum([len(scorer.priors) for scorer in scorers])[:-1])
        shares = np.transpose([group.sum(axis=0) for group in groups]).tolist()
        names = [type(scorer).__name__ for scorer in scorers]
        return {
            item: _sort_by_value(names, item_shares)
            for item, item_shares in zip(results.items[row].tolist(), shares, strict=True)
        }
