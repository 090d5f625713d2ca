"""Scorers that read the times of events: what is popular lately, and what is due again."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from soda_jax.data.events import TICKS_PER_SECOND, TIME
from soda_jax.data.sequences import Sequences
from soda_jax.data.transitions import compute_transition_scores, keep_row_top_k
from soda_jax.kernels.matching import reduce_matches
from soda_jax.retrieval.data_scorers import find_most_repeated_items
from soda_jax.retrieval.scorers import Features, Query, Scorer, ScorerFitInputs, Tables
from soda_jax.retrieval.sparse_rows import gather_sparse_rows, store_sparse_rows

# As fractions of the log's events, so that they suit a log of days as well as one of decades.
_TREND_HALF_LIVES = {"short": 0.003, "medium": 0.015, "long": 0.075}
_MIN_EVENT_AGE = 0.001
_PROPOSAL_WINDOW, _PROPOSAL_HALF_LIFE, _FEATURE_WINDOW = 512, 384, 1024
_BASKET_HALF_LIFE, _PRIOR_COUNT = 5, 5
_LATEST_FRACTION, _NEIGHBOR_COUNT, _SOURCE_COUNT, _SOURCE_DECAY = 0.2, 32, 32, 0.9
_MIN_AGE = 1e-3  # Of the log's duration.


@dataclasses.dataclass(frozen=True)
class Trending(Scorer):
    """An item's decayed counts at the end of the log, and the age of its first and last event.

    An age is the fraction of the log's events that are later. It proposes the items with the
    highest medium-term count.
    """

    candidates: int = 24

    reads_model: ClassVar = False
    needs: ClassVar = ("times",)
    priors: ClassVar = {"short": 0.0, "medium": 0.5, "long": 0.0} | dict.fromkeys(
        ("growth", "first", "last"), 0.0
    )

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        log, item_count = inputs.training.drop_negative_feedback(), inputs.item_count
        items = log.items()
        _, indices, counts = np.unique(log.get_column(TIME), False, True, True)
        ages = (1 - np.cumsum(counts) / len(items))[indices]
        tables = {
            name: np.log1p(np.bincount(items, 0.5 ** (ages / half_life), item_count))
            for name, half_life in _TREND_HALF_LIVES.items()
        }
        first_ages, last_ages = np.zeros(item_count), np.ones(item_count)
        np.maximum.at(first_ages, items, ages)
        np.minimum.at(last_ages, items, ages)
        tables |= {
            "growth": tables["long"] - np.log1p(np.bincount(items, minlength=item_count) / 10),
            "first": np.log(first_ages + _MIN_EVENT_AGE),
            "last": np.log(last_ages + _MIN_EVENT_AGE),
        }
        top_items = np.argsort(-tables["medium"], kind="stable")[: self.candidates]
        features = np.column_stack([tables[name] for name in self.priors])
        return {"features": features.astype(np.float32), "top": top_items.astype(np.int32)}

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        return jnp.tile(tables["top"], (len(query.beam), 1))

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        values = jnp.unstack(tables["features"][items], axis=-1)
        return dict(zip(self.priors, values, strict=True))


@dataclasses.dataclass(frozen=True)
class Repurchase(Scorer):
    """How regularly the user has chosen an item, and whether it is due again.

    It proposes the user's most frequent items. Durations are fractions of the log's, and the
    features that need them are 0 for a request without times.
    """

    candidates: int = 64

    reads_model: ClassVar = False
    needs: ClassVar = ("times",)
    priors: ClassVar = dict.fromkeys(
        ("count", "medium", "long", "share", "last", "due", "rate"), 0.0
    )

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        log = inputs.training.drop_negative_feedback()
        buyer_counts = np.bincount(log.find_distinct_pairs()[1], minlength=inputs.item_count)
        repeat_counts = log.count_items(inputs.item_count) - buyer_counts
        return {
            "duration": np.float32(max(np.ptp(log.get_column(TIME)), 1) / TICKS_PER_SECOND),
            "rates": np.log1p(repeat_counts / (buyer_counts + _PRIOR_COUNT), dtype=np.float32),
        }

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        history, decay = query.history[:, :_PROPOSAL_WINDOW], 0.5 ** (1 / _PROPOSAL_HALF_LIFE)
        return find_most_repeated_items(history, decay, self.candidates)

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        history, baskets, seconds = (
            x[:, :_FEATURE_WINDOW]
            for x in (query.history, query.columns["basket"], query.columns["age"])
        )
        timed_mask, ages = _has_times(query), jnp.nan_to_num(seconds) / tables["duration"]
        # The duplicates within a basket are adjacent.
        first_mask = (jnp.diff(history, prepend=-1) != 0) | (jnp.diff(baskets, prepend=-1) != 0)
        basket_decays = 0.5 ** (baskets / _BASKET_HALF_LIFE)
        decays = jnp.ones_like(ages), 0.5 ** (12 * ages), 0.5 ** (3 * ages), basket_decays
        counts, medium, long, by_basket, first_age, negated_last_age = reduce_matches(
            items, history, [first_mask * x for x in decays], [ages, -ages]
        )
        basket_mask = (jnp.diff(baskets, prepend=-1) != 0) & (history >= 0)
        basket_total = jnp.sum(basket_decays * basket_mask, axis=1, keepdims=True)
        last_age = _MIN_AGE - negated_last_age
        interval = (first_age + negated_last_age) / (counts - 1) + _MIN_AGE
        timed_features = {
            "medium": 2 * jnp.log1p(medium),
            "long": 2 * jnp.log1p(long),
            "share": 4 * by_basket / (basket_total + 0.5),
            "last": jnp.where(counts > 0, -jnp.log(jnp.minimum(last_age, 1)) / 2, 0),
            "due": jnp.where(counts > 1, jnp.log(last_age / interval), 0),
        }
        return {
            "count": 2 * jnp.log1p(counts),
            "rate": 4 * tables["rates"][items],
            **{name: jnp.where(timed_mask, x, 0) for name, x in timed_features.items()},
        }


@dataclasses.dataclass(frozen=True)
class Cooccurrence(Scorer):
    """How often an item occurs near the history's latest items, above all in recent events.

    Unlike `Successors`, it counts both directions and within baskets, relative to both items'
    frequencies. It proposes the items with the highest single term.
    """

    candidates: int = 32

    reads_model: ClassVar = False
    needs: ClassVar = ("times",)
    priors: ClassVar = {"recent": 0.5, "basket": 0.0}

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        logs = inputs.training, inputs.training.take_latest_period(_LATEST_FRACTION)
        overall, recent = (_compute_cosines(log, inputs.item_count) for log in logs)
        return store_sparse_rows(keep_row_top_k(overall + 2 * recent, _NEIGHBOR_COUNT))

    def _gather_neighbors(
        self, tables: Tables, query: Query
    ) -> tuple[Int[Array, "user term"], Float[Array, "user term"], Float[Array, "user term"]]:
        """Return the neighbors, their decayed cosines, and their cosines to the latest basket."""
        sources, baskets = (
            query.history[:, :_SOURCE_COUNT],
            query.columns["basket"][:, :_SOURCE_COUNT],
        )
        neighbors, cosines = gather_sparse_rows(tables, sources, _NEIGHBOR_COUNT)
        decays = _SOURCE_DECAY ** np.arange(sources.shape[1], dtype=np.float32)
        terms = neighbors, cosines * decays[:, None], cosines * (baskets == 0)[..., None]
        return jax.tree.map(lambda x: x.reshape(len(sources), -1), terms)

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        neighbors, scores, _ = self._gather_neighbors(tables, query)
        _, indices = jax.lax.top_k(scores, min(self.candidates, scores.shape[1]))
        return jnp.take_along_axis(neighbors, indices, axis=1)

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        neighbors, *terms = self._gather_neighbors(tables, query)
        sums = reduce_matches(items, neighbors, terms)
        return {name: jnp.log1p(10 * x) for name, x in zip(self.priors, sums, strict=True)}


def _compute_cosines(log: Sequences, item_count: int) -> sparse.csr_array:
    """Return `(C + C.T)[a, b] / sqrt((n[a] + 5) * (n[b] + 5)) / 2`, for the event counts `n`."""
    counts = compute_transition_scores(log, item_count, within_baskets=True)
    counts = counts + counts.T
    counts -= sparse.diags_array(counts.diagonal())
    scales = sparse.diags_array((2 * (log.count_items(item_count) + _PRIOR_COUNT)) ** -0.5)
    return sparse.csr_array(scales @ counts @ scales, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Context(Scorer):
    """Features of the request alone, by which the mixer's hidden units weight the others."""

    reads_model: ClassVar = False
    needs: ClassVar = ("times",)
    priors: ClassVar = dict.fromkeys(("length", "baskets", "elapsed", "timed"), 0.0)

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        history_mask, timed_mask = query.history >= 0, _has_times(query)
        last_baskets = jnp.max(query.columns["basket"] * history_mask, axis=1, keepdims=True)
        values = (
            jnp.log1p(jnp.sum(history_mask, axis=1, keepdims=True)),
            timed_mask * jnp.log1p(last_baskets),
            jnp.where(timed_mask, jnp.log1p(100 * query.columns["age"][:, :1]) / 4, 0),
            1.0 * timed_mask,
        )
        return {
            name: jnp.broadcast_to(x, items.shape)
            for name, x in zip(self.priors, values, strict=True)
        }


def _has_times(query: Query) -> Bool[Array, "user 1"]:
    return ~jnp.isnan(query.columns["age"][:, :1])
