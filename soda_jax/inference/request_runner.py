"""Turns histories of item indices into recommendations, a chunk at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from soda_jax.data.sequences import Sequences
from soda_jax.inference.eligibility import EligibleItems
from soda_jax.inference.explanations import Explainer
from soda_jax.inference.options import Options
from soda_jax.inference.popular_items import PopularItems
from soda_jax.inference.ranker import Ranker, RankRequest
from soda_jax.inference.results import Explanation, Recommendations
from soda_jax.kernels.gumbel import create_sampling
from soda_jax.retrieval.searcher import Ranking

_MAX_HISTORIES_PER_CHUNK, _MAX_RANKS_PER_CHUNK = 2**15, 2**22


class RequestRunner:
    """Runs one `options`, whose `exclude_seen` is not None, on consecutive chunks of histories.

    Attributes:
        chunk_size: The number of histories whose results fit in bounded memory.
    """

    def __init__(
        self,
        options: Options,
        eligible: EligibleItems,
        ranker: Ranker,
        explainer: Explainer,
        popular_items: PopularItems,
        item_ids: Sequence[str],
    ):
        self._options, self._eligible, self._item_ids = options, eligible, item_ids
        self._ranker, self._explainer, self._popular_items = ranker, explainer, popular_items
        self._k, self._history_count = min(options.k, len(item_ids)), 0
        self.chunk_size = min(_MAX_HISTORIES_PER_CHUNK, _MAX_RANKS_PER_CHUNK // self._k + 1)

    def _create_request(self, histories: Sequences) -> RankRequest:
        """Leave out the empty histories. The others keep their index among all chunks."""
        options, rows = self._options, np.flatnonzero(histories.lengths)
        request_indices = self._history_count + rows
        self._history_count += len(histories)
        histories = histories[rows]
        return RankRequest(
            histories,
            histories if options.exclude_seen else histories.take_latest(0),
            request_indices,
            self._eligible,
            self._k,
            create_sampling(options.temperature, options.seed),
            needs_features=options.explain,
        )

    def rank_sequences(self, histories: Sequences) -> Ranking:
        """Rank for all histories at once, which must be the runner's only call."""
        shape = len(histories), self._k
        ranking = Ranking(np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))
        for start in range(0, len(histories), self.chunk_size):
            request = self._create_request(histories[start : start + self.chunk_size])
            if len(request.histories):
                results = self._ranker.rank_items(request).ranking
                for array, values in zip(ranking, results, strict=True):
                    array[request.request_indices, : values.shape[1]] = values
        return ranking

    def recommend_chunk(self, histories: Sequences) -> Iterator[Recommendations]:
        results = self._iterate_results(self._create_request(histories))
        popular = None if histories.lengths.all() else self._recommend_popular()
        for length in histories.lengths.tolist():
            yield next(results) if length or popular is None else popular

    def _iterate_results(self, request: RankRequest) -> Iterator[Recommendations]:
        ranked = self._ranker.rank_items(request)
        rows = zip(ranked.ranking.items.tolist(), ranked.ranking.scores.tolist(), strict=True)
        for row, (items, scores) in enumerate(rows):
            item_ids, explanations = [self._item_ids[item] for item in items if item >= 0], None
            if self._options.explain:
                explanations = self._explainer.explain_items(request, ranked, row)
            yield Recommendations(item_ids, scores[: len(item_ids)], False, explanations)

    def _recommend_popular(self) -> Recommendations:
        items = self._popular_items.select_top(self._k, self._eligible)
        scores = self._popular_items.log_p[items].tolist()
        explanations = [Explanation({}, {}) for _ in items] if self._options.explain else None
        return Recommendations([self._item_ids[item] for item in items], scores, True, explanations)
