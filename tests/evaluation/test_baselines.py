"""Tests of the baselines against Python loops and NumPy's solver."""

import dataclasses
import itertools
import math
from collections import Counter

import builders
import numpy as np
import pytest

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import IS_TARGET, TIME
from soda_jax.data.protocols import split_dataset
from soda_jax.data.sequences import Sequences
from soda_jax.evaluation.baselines import histories, item_matrices
from soda_jax.evaluation.baselines.grids import EaseConfig, KnownEvents, Settings, create_grids
from soda_jax.evaluation.baselines.histories import TICKS_PER_DAY, HistoryBatch, Recency
from soda_jax.evaluation.baselines.item_matrices import KnnConfig
from soda_jax.evaluation.baselines.tuning import rank_batches, rank_with_baselines
from soda_jax.evaluation.held_out import HeldOutSet

ITEM_COUNT = 40


def create_timed_log(seed, user_count=60):
    """Return a log with baskets, repeats and negative feedback."""
    log, rng = builders.create_random_log(user_count, 14, seed), np.random.default_rng(seed)
    days = np.concatenate([np.sort(rng.integers(12, size=length)) for length in log.lengths])
    columns = {TIME: days * TICKS_PER_DAY, IS_TARGET: rng.random(len(days)) < 0.85}
    return dataclasses.replace(log, columns=columns)


def list_positives(log):
    """Return each sequence's `(item, day)` pairs, without negative feedback."""
    days = (log.get_column(TIME) // TICKS_PER_DAY).tolist()
    events = zip(log.items().tolist(), days, log.get_column(IS_TARGET), strict=True)
    return [
        [(item, day) for item, day, is_target in itertools.islice(events, length) if is_target]
        for length in log.lengths
    ]


TRAINING, HISTORIES = create_timed_log(0), create_timed_log(1, 25)
EVENTS = list(itertools.chain(*list_positives(TRAINING)))
COUNTS = Counter(item for item, _ in EVENTS)
USER_ITEM_MATRIX = np.array(
    [np.isin(range(ITEM_COUNT), [item for item, _ in user]) for user in list_positives(TRAINING)],
    float,
)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(histories, "_EVENTS_PER_BATCH", 2048)
    monkeypatch.setattr(histories, "_HISTORIES_PER_BATCH", 16)
    monkeypatch.setattr(item_matrices, "_ENTRIES_PER_BLOCK", 500)


def assert_rankings(
    name, settings, score_item, counts=COUNTS, logs=(TRAINING, HISTORIES), **fields
):
    """Expect positive scores first, and then descending `counts`."""
    training, queries = logs
    known = KnownEvents(training.drop_negative_feedback(), ITEM_COUNT, **fields)
    grid = create_grids(known)[name]
    (ranker,) = grid.fit_rankers(known, [settings or grid.default]).values()
    rankings = rank_batches(
        {ranker: (False, True)}, HistoryBatch.split_histories(queries, ITEM_COUNT)
    )
    for row, (seen, events) in enumerate(
        zip(queries.to_lists(), list_positives(queries), strict=True)
    ):
        keys = [(-round(max(score_item(events, x), 0), 9), -counts[x]) for x in range(ITEM_COUNT)]
        order = sorted(range(ITEM_COUNT), key=keys.__getitem__)
        assert rankings[ranker, False][row].tolist() == order[:20]
        unseen = [item for item in order if item not in seen] + [-1] * 20
        assert rankings[ranker, True][row].tolist() == unseen[:20]


def weight_by_baskets(events, half_life, max_baskets=math.inf):
    ages = [len({day for _, day in events if day > own_day}) for _, own_day in events]
    pairs = zip(events, ages, strict=True)
    return [(item, 0.5 ** (age / half_life)) for (item, _), age in pairs if age < max_baskets]


def test_popularity_skips_excluded_items_and_pads():
    logs = TRAINING, builders.create_random_log(25, 90)
    assert_rankings("popularity", None, lambda events, item: 0, logs=logs)


def test_recent_popularity_decays_counts_from_end_of_log():
    counts = Counter()
    for item, day in EVENTS:
        counts[item] += 0.5 ** ((11 - day) / 1.3)
    settings = Settings(model=Recency(half_life_days=1.3))
    assert_rankings("recent_popularity", settings, lambda events, item: 0, counts)


def test_buy_again_decays_counts_by_baskets():
    def score_item(events, item):
        return sum(weight for source, weight in weight_by_baskets(events, 2) if source == item)

    assert_rankings("buy_again", Settings(Recency(2)), score_item)


def test_buy_again_decays_counts_by_days_and_fills_from_latest_events():
    def score_item(events, item):
        return sum(0.5 ** ((12 - day) / 3) for source, day in events if source == item)

    first_day = sorted(day for _, day in EVENTS)[(len(EVENTS) - 1) * 3 // 4]
    counts = Counter(item for item, day in EVENTS if day >= first_day)
    assert_rankings("buy_again", Settings(Recency(half_life_days=3), 0.25), score_item, counts)


def test_transitions_match_python_loop():
    logs = builders.create_random_log(20, 8), builders.create_random_log(20, 8, 1)
    counts = Counter()
    for items in logs[0].to_lists():
        for (start, source), (end, successor) in itertools.combinations(enumerate(items), 2):
            counts[source, successor] += (end - start <= 5) / (end - start)

    def score_item(events, item):
        recent = enumerate(events[::-1][:5])
        return sum(0.6**age * counts[source, item] for age, (source, _) in recent)

    assert_rankings("transitions", None, score_item, Counter(logs[0].events.tolist()), logs)


@pytest.mark.parametrize("config", [KnnConfig(5, 0, 1), KnnConfig(30, 10, 0)])
def test_item_knn_matches_dense_cosine(config):
    gram = USER_ITEM_MATRIX.T @ USER_ITEM_MATRIX
    similarity = gram / (np.sqrt(np.outer(gram.diagonal(), gram.diagonal())) + config.shrinkage)
    similarity[np.diag_indices(ITEM_COUNT)] *= config.self_weight
    for row in similarity:
        order = sorted(range(ITEM_COUNT), key=lambda item: (-round(row[item], 9), -COUNTS[item]))
        row[order[config.neighbors :]] = 0

    def score_item(events, item):
        return sum(w * similarity[source, item] for source, w in weight_by_baskets(events, 1, 3))

    assert_rankings("item_knn", Settings(Recency(1, max_baskets=3), model=config), score_item)


@pytest.mark.parametrize("max_items", [12, 100])
def test_ease_matches_ridge_regression_on_most_frequent_items(max_items):
    items = sorted(range(ITEM_COUNT), key=lambda item: -COUNTS[item])[:max_items]
    weights = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for item in items:
        others = [other for other in items if other != item]
        x, y = USER_ITEM_MATRIX[:, others], USER_ITEM_MATRIX[:, item]
        weights[others, item] = np.linalg.solve(x.T @ x + 7 * np.eye(len(others)), x.T @ y)

    def score_item(events, item):
        return sum(w * weights[source, item] for source, w in weight_by_baskets(events, 4))

    settings = Settings(Recency(4), model=EaseConfig(7))
    assert_rankings("ease", settings, score_item, max_ease_items=max_items)


def create_dataset(log, boundary_days):
    item_ids, user_ids = (list(map(str, range(count))) for count in (ITEM_COUNT, len(log)))
    fields = item_ids, item_ids, item_ids, user_ids, log.lengths, log.events
    boundaries = tuple(day * TICKS_PER_DAY for day in boundary_days)
    return split_dataset(Dataset(*fields, event_columns=log.columns), "time", boundaries)


def create_trend_log(test_item):
    """Return 40 users' 12 daily events. Item 0 leads until day 5, 1 until day 8, and then 2."""
    events = np.tile(np.array([0] * 6 + [1, 1, 1, 2, test_item, test_item], np.int32), 40)
    columns = {TIME: np.tile(np.arange(12) * TICKS_PER_DAY, 40)}
    return Sequences.from_lengths(events, np.full(40, 12), np.arange(40), columns)


def rank_split(dataset, split):
    return rank_with_baselines(dataset, split, HeldOutSet.from_dataset(dataset, split).histories)


def test_rank_with_baselines_tunes_on_validation_and_refits_before_test():
    dataset = create_dataset(create_trend_log(3), (7, 10))
    valid, test = (rank_split(dataset, split) for split in ("valid", "test"))
    assert valid["popularity"][False].rankings[0, 0] == 0
    assert valid["recent_popularity"][False].rankings[0, 0] == 1
    assert valid["recent_popularity"][False].settings == {"half_life_days": 0.75}
    assert test["recent_popularity"][False].settings == {"half_life_days": 0.75}
    assert test["recent_popularity"][False].rankings[0, :4].tolist() == [2, 1, 0, 3]


def test_rank_with_baselines_ignores_test_targets_and_order_within_baskets():
    log, rng = create_timed_log(2), np.random.default_rng(0)
    times = log.columns[TIME]
    order = np.lexsort([rng.random(len(times)), times, log.flatten_events()[0]])
    events = np.where(times == 11 * TICKS_PER_DAY, 0, log.events)[order]
    columns = {name: column[order] for name, column in log.columns.items()}
    changed = dataclasses.replace(log, events=events, columns=columns)
    first, second = (rank_split(create_dataset(x, (8, 11)), "test") for x in (log, changed))
    np.testing.assert_equal(first, second)


def test_rank_with_baselines_uses_defaults_without_training_or_validation_events():
    results = rank_split(create_dataset(create_trend_log(3), (0, 0)), "test")
    assert results["ease"][False].settings == {"l2_penalty": 400}
    assert results["ease"][False].rankings[0].tolist() == list(range(20))
