"""Defines each baseline by the settings that are tuned, and fits it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import sparse

from soda_jax.data.events import TIME
from soda_jax.data.sequences import Sequences
from soda_jax.data.transitions import WINDOW, compute_transition_scores
from soda_jax.evaluation.baselines.histories import (
    TICKS_PER_DAY,
    Recency,
    build_item_matrix,
    compute_basket_ages,
)
from soda_jax.evaluation.baselines.item_matrices import (
    KnnConfig,
    compute_similarities,
    iterate_ease_weights,
)
from soda_jax.evaluation.baselines.rankers import (
    DenseItemMatrix,
    PopularityOrder,
    Ranker,
    SparseItemMatrix,
)

MAX_EASE_ITEMS = 8192
"""EASE covers this many most frequent items. Its memory is quadratic, and its time cubic."""
MAX_EVENTS_PER_USER = 500
"""Item-kNN and EASE count each user's latest events, as their time is quadratic in that count."""
_MAX_SUCCESSORS = 200
_TRANSITION_RECENCY = Recency(half_life_baskets=np.log(0.5) / np.log(0.6), max_baskets=WINDOW)
_BASKET_HALF_LIVES = 32, 16, 8, 4, 2, 1, 0.5


class Settings(NamedTuple):
    """One point of a baseline's grid."""

    history: Recency = Recency()
    """The weights of a history's events."""
    latest_fraction: float = 1.0
    """The fraction of the known events, the latest ones, that the baseline is fitted on."""
    model: Any = None
    """What `Grid.fit_models` takes."""

    def to_json(self) -> dict[str, float]:
        """Flatten the settings, without those that have no effect."""
        fields = self.history._asdict() | (self.model._asdict() if self.model else {})
        fields.pop("max_baskets")  # It follows from the half-life.
        fields["latest_fraction"] = self.latest_fraction if self.latest_fraction < 1 else None
        return {name: value for name, value in fields.items() if value is not None}


class EaseConfig(NamedTuple):
    l2_penalty: float


@dataclasses.dataclass(frozen=True)
class KnownEvents:
    """The events that baselines are fitted on, which hold no negative feedback."""

    events: Sequences
    item_count: int
    max_ease_items: int = MAX_EASE_ITEMS
    query_mask: Bool[np.ndarray, " item"] | None = None
    """If given, no history that will be ranked has another item."""

    @functools.cached_property
    def popularity(self) -> PopularityOrder:
        return PopularityOrder(self.events.count_items(self.item_count))

    def build_interactions(self) -> sparse.csr_array:
        latest = self.events.take_latest(MAX_EVENTS_PER_USER)
        return build_item_matrix(latest, self.item_count).astype(np.float32)

    def take_latest_fraction(self, fraction: float) -> KnownEvents:
        if fraction == 1 or not self.events.lengths.any():
            return self
        times = self.events.get_column(TIME)
        keep_mask = times >= np.quantile(times, 1 - fraction, method="lower")
        return dataclasses.replace(self, events=self.events.select_events(keep_mask))

    def list_time_recencies(self, count: int) -> list[Recency]:
        """Return half-lives of 1/2, 1/4, ... of the log's duration; none without times."""
        times = self.events.get_column(TIME)
        days = float(np.ptp(times)) / TICKS_PER_DAY if len(times) else 0
        half_lives = [float(f"{days / 2**exponent:.2g}") for exponent in range(1, count + 1)]
        return [Recency(half_life_days=half_life) for half_life in half_lives if half_life]


class Grid(NamedTuple):
    fit_models: Callable[[KnownEvents, Sequence[Any]], Iterator[Ranker]]
    """Yields one ranker for each `Settings.model`, sharing the work between them."""
    default: Settings = Settings()
    axes: Mapping[str, Sequence[Any]] = {}
    """The values to try for fields of `Settings`, in the order in which they are tuned."""

    def fit_rankers(self, known: KnownEvents, points: Sequence[Settings]) -> dict[Settings, Ranker]:
        """Fit each distinct model once."""
        rankers = {}
        for fraction in dict.fromkeys(point.latest_fraction for point in points):
            group = [point for point in points if point.latest_fraction == fraction]
            models = list(dict.fromkeys(point.model for point in group))
            fitted = list(self.fit_models(known.take_latest_fraction(fraction), models))
            for point in group:
                ranker = fitted[models.index(point.model)]
                rankers[point] = dataclasses.replace(ranker, recency=point.history)
        return rankers


def _fit_popularity(known: KnownEvents, models: Sequence[None]) -> Iterator[Ranker]:
    yield Ranker(known.popularity)


def _fit_recent_popularity(known: KnownEvents, models: Sequence[Recency]) -> Iterator[Ranker]:
    """Measure ages from the log's end, or without times from the end of each user's sequence."""
    events, items = known.events, known.events.items()
    if TIME in events.columns:
        ages = ((events.find_end_time() or 0) - events.get_column(TIME)) / TICKS_PER_DAY
    else:
        ages = compute_basket_ages(events)
    for recency in models:
        counts = np.bincount(items, recency.compute_weights(ages), known.item_count)
        yield Ranker(PopularityOrder(counts))


def _fit_buy_again(known: KnownEvents, models: Sequence[None]) -> Iterator[Ranker]:
    yield Ranker(known.popularity, SparseItemMatrix(None))


def _fit_transitions(known: KnownEvents, models: Sequence[None]) -> Iterator[Ranker]:
    counts = compute_transition_scores(
        known.events,
        known.item_count,
        np.float64,
        max_successors=_MAX_SUCCESSORS,
        tie_ranks=known.popularity.ranks,
    )
    yield Ranker(known.popularity, SparseItemMatrix(counts))


def _fit_item_knn(known: KnownEvents, models: Sequence[KnnConfig]) -> Iterator[Ranker]:
    interactions, tie_ranks = known.build_interactions(), known.popularity.ranks
    for matrix in compute_similarities(interactions, models, tie_ranks, known.query_mask):
        yield Ranker(known.popularity, SparseItemMatrix(matrix))


def _fit_ease(known: KnownEvents, models: Sequence[EaseConfig]) -> Iterator[Ranker]:
    used_count = np.count_nonzero(known.events.count_items(known.item_count))
    items = known.popularity.items[: np.clip(used_count, 1, known.max_ease_items)]
    l2_penalties = [model.l2_penalty for model in models]
    for weights in iterate_ease_weights(known.build_interactions()[:, items], l2_penalties):
        yield Ranker(known.popularity, DenseItemMatrix(items, weights))


def create_grids(known: KnownEvents) -> dict[str, Grid]:
    """Return the baselines by name. `known` sets only the half-lives in days, if it has times."""
    has_times = TIME in known.events.columns
    basket_recencies = list(map(Recency, _BASKET_HALF_LIVES))
    trends = known.list_time_recencies(12) if has_times else basket_recencies
    fractions = (1, 1 / 4, 1 / 16, 1 / 64) if has_times else ()
    # Truncating a history at a weight of 2^-8 bounds the time of a matrix product.
    truncated_recencies = [Recency(half, max_baskets=int(8 * half)) for half in (8, 2, 1, 0.5)]
    matrix_axes = {"history": [Recency(), *truncated_recencies], "latest_fraction": fractions}
    knn_configs = [
        KnnConfig(neighbors, shrinkage, self_weight)
        for neighbors in (20, 200)
        for shrinkage in (0, 100)
        for self_weight in (0, 1)
    ]
    ease_configs = list(map(EaseConfig, (6, 25, 100, 400, 1600, 6400)))
    return {
        "popularity": Grid(_fit_popularity),
        "recent_popularity": Grid(
            _fit_recent_popularity, Settings(model=Recency()), {"model": trends}
        ),
        "buy_again": Grid(
            _fit_buy_again,
            axes={
                "history": [*basket_recencies, *known.list_time_recencies(6)],
                "latest_fraction": fractions,
            },
        ),
        "transitions": Grid(_fit_transitions, Settings(_TRANSITION_RECENCY)),
        "item_knn": Grid(
            _fit_item_knn,
            Settings(model=KnnConfig(50, 10, 1)),
            matrix_axes | {"model": knn_configs},
        ),
        "ease": Grid(
            _fit_ease, Settings(model=EaseConfig(400)), matrix_axes | {"model": ease_configs}
        ),
    }
