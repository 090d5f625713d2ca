"""Scorers that read where in its users' histories an item occurs. They need no times."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from soda_jax.data.sequences import enumerate_groups
from soda_jax.retrieval.scorers import (
    RECENCY_WEIGHTS,
    Features,
    Query,
    Scorer,
    ScorerFitInputs,
    Tables,
)

_END_DECAY, _PERIOD_ITERATIONS, _PRIOR_COUNT = 0.6, 8, 2
_MIN_PERIOD_SCALE = 0.01


@dataclasses.dataclass(frozen=True)
class Chronology(Scorer):
    """An item's positions in histories, and its period, which is estimated from them.

    The periods are a ridge fit of `item's period = user's period + position`, where a history's
    positions run from -0.5 to 0.5.
    """

    reads_model: ClassVar = False
    priors: ClassVar = dict.fromkeys(
        ("position", "first", "late", "period", "period_offset", "period_distance"), 0.0
    )

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        log, item_count = inputs.training.drop_negative_feedback(), inputs.item_count
        items, (users, indices) = log.items(), enumerate_groups(log.lengths)
        lengths, counts = log.lengths[users], np.bincount(items, minlength=item_count)
        positions = (indices + 0.5) / lengths - 0.5
        position_sums = np.bincount(items, positions, item_count)
        periods = mean_positions = position_sums / (counts + _PRIOR_COUNT)
        for _ in range(_PERIOD_ITERATIONS):
            # A history's positions sum to 0, so they drop out of the user's period.
            user_periods = np.bincount(users, periods[items], len(log)) / log.lengths.clip(1)
            user_sums = np.bincount(items, user_periods[users], item_count)
            periods = (user_sums + position_sums) / (counts + 1)
        columns = (
            8 * mean_positions,
            np.log1p(np.bincount(items[indices == 0], minlength=item_count)),
            np.log1p(np.bincount(items, _END_DECAY ** (lengths - 1 - indices), item_count)),
            periods / max(periods.std(), _MIN_PERIOD_SCALE),
        )
        return {"features": np.column_stack(columns).astype(np.float32)}

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        values = jnp.unstack(tables["features"][items], axis=-1)
        weights = (query.recent >= 0) * RECENCY_WEIGHTS
        period_sums = jnp.sum(tables["features"][query.recent, -1] * weights, 1, keepdims=True)
        offsets = values[-1] - period_sums / jnp.maximum(jnp.sum(weights, 1, keepdims=True), 1)
        return dict(zip(self.priors, (*values, offsets, jnp.abs(offsets)), strict=True))


@dataclasses.dataclass(frozen=True)
class Activity(Scorer):
    """The mean log length of the histories that have an item, and its distance to the user's."""

    reads_model: ClassVar = False
    priors: ClassVar = {"length": 0.0, "length_distance": 0.0}

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        log = inputs.training.drop_negative_feedback()
        (users, items), log_lengths = log.flatten_events(), np.log(log.lengths.clip(1))
        prior = _PRIOR_COUNT * log_lengths.sum() / max(np.count_nonzero(log.lengths), 1)
        sums = np.bincount(items, log_lengths[users], inputs.item_count) + prior
        counts = np.bincount(items, minlength=inputs.item_count) + _PRIOR_COUNT
        return {"log_lengths": (sums / counts).astype(np.float32)}

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        log_lengths = tables["log_lengths"][items]
        history_lengths = jnp.sum(query.history >= 0, axis=1, keepdims=True)
        distances = jnp.abs(log_lengths - jnp.log(jnp.maximum(history_lengths, 1)))
        return {"length": 2 * log_lengths, "length_distance": 3 * distances}
