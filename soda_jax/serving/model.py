"""One loaded state of a run, with every executable that a request can need."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from soda_jax.errors import SodaError
from soda_jax.inference.history import HistoryLike
from soda_jax.inference.recommender import Recommender
from soda_jax.inference.results import Recommendations
from soda_jax.io.filesystem import PathLike
from soda_jax.serving.executables import ExecutableStore
from soda_jax.serving.schemas import RecommendRequest, SimilarRequest

type ResponseFields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ServedModel:
    recommender: Recommender
    executables: ExecutableStore
    version: int

    @classmethod
    def load(
        cls, run: PathLike, executables: ExecutableStore, exclude_seen: bool | None = None
    ) -> ServedModel:
        """Load the served version of `run`, and run each of its searches once."""
        recommender = Recommender(run)
        if exclude_seen is not None:
            recommender.exclude_seen = exclude_seen
        with executables.activate():
            recommender.warm_up()
            executables.pause()
            recommender.preload()
        executables.release_unused()
        return cls(recommender, executables, recommender.directory.read_manifest().version)

    def refresh_withdrawals(self) -> ServedModel:
        """Return this model with the run's current withdrawals. It loads and compiles nothing."""
        return dataclasses.replace(self, recommender=self.recommender.refresh_withdrawals())

    def get_batch_key(self, request: RecommendRequest) -> Hashable | None:
        """Return None for a request that is searched alone.

        Every `k` up to the beam width is a prefix of the same search. A sample depends on the
        history's index in its batch.
        """
        recommender = self.recommender
        if request.temperature or request.k > recommender.beam:
            return None
        exclude_seen = request.exclude_seen
        return (
            recommender.exclude_seen if exclude_seen is None else exclude_seen,
            None if request.allow is None else tuple(request.allow),
            tuple(request.block),
            tuple(request.filter),
            request.skip_unknown,
        )

    def recommend_items(
        self, requests: Sequence[RecommendRequest]
    ) -> list[ResponseFields | SodaError]:
        """Search once for `requests`, which have equal batch keys."""
        outcomes: list[Any] = [None] * len(requests)
        histories = {}
        for index, request in enumerate(requests):
            try:
                histories[index] = str(request.user), self._resolve_history(request)
            except SodaError as error:
                outcomes[index] = error
        options = max(requests, key=lambda request: request.k).create_options()
        with self.executables.activate():
            results = list(self.recommender.stream(histories.values(), options))
        for index, result in zip(histories, results, strict=True):
            outcomes[index] = self._describe_items(result, requests[index].k)
            outcomes[index]["popular"] = result.popular
        return outcomes

    def find_similar_items(self, request: SimilarRequest) -> ResponseFields:
        with self.executables.activate():
            result = self.recommender.similar(str(request.item), request.create_options())
        return self._describe_items(result, request.k)

    def _resolve_history(self, request: RecommendRequest) -> HistoryLike:
        """Validating each history first spares its batch a second search."""
        user, history = str(request.user), request.create_history()
        if history is None:
            history = self.recommender.get_history(user, request.skip_unknown)
            history = dataclasses.replace(history, time=request.time)
        self.recommender.history_encoder.encode_history(user, history, request.skip_unknown)
        return history

    def _describe_items(self, result: Recommendations, k: int) -> ResponseFields:
        items, titles = result.items[:k], self.recommender.titles
        fields = {"items": items, "scores": result.scores[:k], "titles": [titles[x] for x in items]}
        if result.explanations is None:
            return fields
        return fields | {"explanations": [x._asdict() for x in result.explanations[:k]]}
