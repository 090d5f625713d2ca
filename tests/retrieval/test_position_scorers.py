"""Tests of the scorers that read positions in histories, against loops and least squares."""

import builders
import numpy as np
import pytest
from builders import ITEM_COUNT, compute_scorer_features

from soda_jax.retrieval.position_scorers import Activity, Chronology

TRAINING = builders.create_timed_log(40, 12, seed=1)
SEQUENCES = [
    [event.item for event in events if event.is_target] for events in builders.list_events(TRAINING)
]
EVENTS = [
    (user, item, index, len(items))
    for user, items in enumerate(SEQUENCES)
    for index, item in enumerate(items)
]
HISTORIES = builders.create_random_log(5, 12)


def solve_periods():
    design, positions = np.zeros((len(EVENTS), ITEM_COUNT + len(SEQUENCES))), []
    for row, (user, item, index, length) in enumerate(EVENTS):
        design[row, [item, ITEM_COUNT + user]] = 1, -1
        positions.append((index + 0.5) / length - 0.5)
    penalty = np.eye(ITEM_COUNT, design.shape[1])
    targets = np.pad(positions, (0, ITEM_COUNT))
    periods = np.linalg.lstsq(np.vstack([design, penalty]), targets)[0][:ITEM_COUNT]
    return periods / periods.std()


def test_chronology_matches_loop_and_least_squares(monkeypatch):
    monkeypatch.setattr("soda_jax.retrieval.position_scorers._PERIOD_ITERATIONS", 300)
    features, periods = compute_scorer_features(Chronology(), TRAINING, HISTORIES), solve_periods()
    for user, history in enumerate(HISTORIES.to_lists()):
        recent = history[::-1][:8]
        user_period = np.average(periods[recent], weights=0.65 ** np.arange(len(recent)))
        for item in range(ITEM_COUNT):
            occurrences = [(index, length) for _, x, index, length in EVENTS if x == item]
            positions = [(index + 0.5) / length - 0.5 for index, length in occurrences]
            expected = {
                "position": 8 * sum(positions) / (len(positions) + 2),
                "first": np.log1p(sum(index == 0 for index, _ in occurrences)),
                "late": np.log1p(sum(0.6 ** (length - 1 - index) for index, length in occurrences)),
                "period": periods[item],
                "period_offset": periods[item] - user_period,
                "period_distance": abs(periods[item] - user_period),
            }
            actual = {name: values[user, item] for name, values in features.items()}
            assert actual == pytest.approx(expected, abs=1e-3)


def test_chronology_orders_items_that_share_no_history():
    log = builders.create_sequences([[start, start + 1, start + 2] for start in range(8)] * 5)
    periods = compute_scorer_features(Chronology(), log, HISTORIES)["period"][0, :10]
    assert (np.diff(periods) > 0).all()


def test_activity_matches_python_loop():
    features = compute_scorer_features(Activity(), TRAINING, HISTORIES)
    prior = np.mean([np.log(len(items)) for items in SEQUENCES if items])
    for item in range(ITEM_COUNT):
        mean = np.mean([prior, prior, *(np.log(n) for _, x, _, n in EVENTS if x == item)])
        np.testing.assert_allclose(features["length"][:, item], 2 * mean, rtol=1e-5)
        expected = 3 * abs(mean - np.log(HISTORIES.lengths))
        np.testing.assert_allclose(features["length_distance"][:, item], expected, atol=1e-5)


@pytest.mark.parametrize("scorer", [Chronology(), Activity()], ids=str)
def test_features_are_finite_with_empty_and_single_event_histories(scorer):
    log = builders.create_sequences([[], [3], [4]])
    assert np.isfinite(list(compute_scorer_features(scorer, log, log).values())).all()
