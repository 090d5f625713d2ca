"""Tests of the scorers that read times, against Python loops."""

import collections
import dataclasses
import itertools
import math

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT

from soda_jax.data.batches import build_history_columns
from soda_jax.data.events import find_basket_order
from soda_jax.retrieval.scorers import Query, ScorerFitInputs
from soda_jax.retrieval.time_scorers import Context, Cooccurrence, Repurchase, Trending

SLOT_COUNT, ELAPSED_SECONDS = 512, 50
TRAINING = builders.create_timed_log(40, 30, seed=1)
POSITIVES = [
    event for events in builders.list_events(TRAINING) for event in events if event.is_target
]
DURATION = np.ptp([event.time for event in POSITIVES])
ITEMS = np.tile(np.arange(ITEM_COUNT), (6, 1))


@pytest.fixture(scope="module")
def histories():
    log = builders.create_timed_log(len(ITEMS), 400)
    order = find_basket_order(log.lengths, log.events, log.columns)
    times = log.take_latest(1).get_column("time") + ELAPSED_SECONDS * 10**6
    assert log.lengths.max() > SLOT_COUNT / 2
    return dataclasses.replace(log, events=log.events[order], request_times=times)


def run_scorer(scorer, histories):
    @jax.jit
    def compute_outputs(tables, history, columns):
        query = Query(None, None, None, history, history[:, :1], None, columns, None)
        return scorer.propose(tables, query), scorer.features(tables, query, ITEMS)

    tables = scorer.fit(ScorerFitInputs(TRAINING, ITEM_COUNT, None, None))
    columns = build_history_columns(histories, SLOT_COUNT)
    return jax.device_get(compute_outputs(tables, histories.to_newest_first(SLOT_COUNT), columns))


def assert_features_equal(features, user, item, expected):
    actual = {name: values[user, item] for name, values in features.items()}
    assert actual == pytest.approx(expected, abs=2e-3)


def test_trending_matches_python_loop(histories):
    proposals, features = run_scorer(Trending(candidates=3), histories)
    for item in range(ITEM_COUNT):
        times = [event.time for event in POSITIVES if event.item == item]
        ages = [np.mean([event.time > time for event in POSITIVES]) for time in times]
        expected = {
            name: math.log1p(sum(0.5 ** (age / half_life) for age in ages))
            for name, half_life in {"short": 0.003, "medium": 0.015, "long": 0.075}.items()
        }
        expected["growth"] = expected["long"] - math.log1p(len(ages) / 10)
        expected |= {"first": math.log(max(ages) + 0.001), "last": math.log(min(ages) + 0.001)}
        assert_features_equal(features, 1, item, expected)
    assert proposals[1].tolist() == np.argsort(-features["medium"][1])[:3].tolist()


def test_repurchase_matches_python_loop(histories):
    proposals, features = run_scorer(Repurchase(candidates=3), histories)
    buyers = collections.Counter(
        item
        for events in builders.list_events(TRAINING)
        for item in {event.item for event in events if event.is_target}
    )
    for user, events in enumerate(builders.list_events(histories)):
        basket_times = sorted({event.time for event in events}, reverse=True)
        decays = {time: 0.5 ** (index / 5) for index, time in enumerate(basket_times)}
        for item in range(ITEM_COUNT):
            times = {event.time for event in events if event.item == item}
            ages = [(basket_times[0] + ELAPSED_SECONDS - time) / DURATION for time in times]
            repeat_count = sum(event.item == item for event in POSITIVES) - buyers[item]
            expected = {
                "count": 2 * math.log1p(len(ages)),
                "medium": 2 * math.log1p(sum(0.5 ** (12 * age) for age in ages)),
                "long": 2 * math.log1p(sum(0.5 ** (3 * age) for age in ages)),
                "share": 4 * sum(map(decays.get, times)) / (sum(decays.values()) + 0.5),
                "last": -math.log(min(min(ages) + 0.001, 1)) / 2 if ages else 0,
                "due": 0,
                "rate": 4 * math.log1p(repeat_count / (buyers[item] + 5)),
            }
            if len(ages) > 1:
                interval = np.diff(sorted(ages)).mean()
                expected["due"] = math.log((min(ages) + 0.001) / (interval + 0.001))
            assert_features_equal(features, user, item, expected)
        decayed_counts = collections.Counter()
        for slot, event in enumerate(reversed(events)):
            decayed_counts[event.item] += 0.5 ** (slot / 384)
        assert proposals[user].tolist() == [item for item, _ in decayed_counts.most_common(3)]


def test_repurchase_without_times_counts_every_event(histories):
    _, features = run_scorer(Repurchase(), histories.hide_times())
    counts = [np.bincount(items, minlength=ITEM_COUNT) for items in histories.to_lists()]
    np.testing.assert_allclose(features["count"], 2 * np.log1p(counts), rtol=1e-5)
    assert {name for name, values in features.items() if values.any()} == {"count", "rate"}


def compute_expected_cosines(start_time):
    pair_counts, counts = np.zeros((ITEM_COUNT, ITEM_COUNT)), np.full(ITEM_COUNT, 5)
    for events in builders.list_events(TRAINING):
        items = [event.item for event in events if event.is_target and event.time >= start_time]
        np.add.at(counts, items, 1)
        for (index, item), (other_index, other) in itertools.permutations(enumerate(items), 2):
            if item != other and abs(index - other_index) <= 5:
                pair_counts[item, other] += 1 / abs(index - other_index)
    return pair_counts / np.sqrt(np.outer(counts, counts)) / 2


def test_cooccurrence_matches_python_loop(histories, monkeypatch):
    monkeypatch.setattr("soda_jax.retrieval.time_scorers._NEIGHBOR_COUNT", ITEM_COUNT)
    start_time = np.quantile(TRAINING.columns["time"], 0.8, method="higher") / 10**6
    cosines = compute_expected_cosines(0) + 2 * compute_expected_cosines(start_time)
    proposals, features = run_scorer(Cooccurrence(candidates=1), histories)
    for user, events in enumerate(builders.list_events(histories)):
        latest = events[::-1][:32]
        terms = np.array([0.9**age * cosines[event.item] for age, event in enumerate(latest)])
        basket_sums = sum(cosines[event.item] for event in latest if event.time == latest[0].time)
        for name, sums in (("recent", terms.sum(axis=0)), ("basket", basket_sums)):
            np.testing.assert_allclose(features[name][user], np.log1p(10 * sums), atol=1e-4)
        assert terms[:, proposals[user, 0]].max() == pytest.approx(terms.max())


@pytest.mark.parametrize("has_times", [True, False])
def test_context_describes_request(histories, has_times):
    _, features = run_scorer(Context(), histories if has_times else histories.hide_times())
    for user, events in enumerate(builders.list_events(histories)):
        expected = {
            "length": math.log1p(len(events)),
            "baskets": has_times * math.log(len({event.time for event in events})),
            "elapsed": has_times * math.log1p(100 * ELAPSED_SECONDS) / 4,
            "timed": float(has_times),
        }
        assert_features_equal(features, user, 0, expected)
