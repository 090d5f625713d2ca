"""Tests of the conversion of histories to sequences with columns."""

import itertools

import numpy as np
import pandas as pd
import pytest

from soda_jax import History, SodaError
from soda_jax.data.events import RATING, TIME, TYPE, UNKNOWN_TIME
from soda_jax.data.strings import Strings
from soda_jax.inference.history import HistoryEncoder
from soda_jax.inference.item_id_map import ItemIdMap

SECOND = 10**6


def encode_histories(*histories, end_time=50 * SECOND, skip_unknown=False):
    encoder = HistoryEncoder(ItemIdMap("abcd", Strings([""] * 4)), ["view", "buy"], end_time)
    return encoder.encode_histories([("u", history) for history in histories], skip_unknown)


def test_encode_history_sorts_columns_by_time_and_skips_unknown_items():
    history = History(
        list("axbc"), [3, 9, 1, 2], None, ["buy", "buy", "other", None], [5, 1, None, 2.5]
    )
    sequences = encode_histories(history, skip_unknown=True)
    assert sequences.to_lists() == [[1, 2, 0]]
    expected = {TIME: [SECOND, 2 * SECOND, 3 * SECOND], TYPE: [-1, -1, 1], RATING: [np.nan, 2.5, 5]}
    np.testing.assert_equal(sequences.columns, expected)


def test_encode_history_accepts_dataframe_columns():
    events = pd.DataFrame(
        {"item": ["a", "b"], "time": pd.to_datetime([2, 1], unit="s"), "rating": [None, 4]}, [7, 3]
    )
    sequences = encode_histories(History(events["item"], events["time"], ratings=events["rating"]))
    np.testing.assert_equal(sequences.columns, {TIME: [SECOND, 2 * SECOND], RATING: [4, np.nan]})


def test_encode_histories_ignores_order_within_basket():
    results = set()
    for events in itertools.permutations([("a", 1, 1), ("a", 1, 2), ("b", 1, 3), ("c", 2, 4)]):
        items, times, ratings = zip(*events, strict=True)
        sequences = encode_histories(History(items, times, ratings=ratings))
        results.add((*sequences.items(), *sequences.get_column(RATING)))
    assert len(results) == 1


def test_encode_histories_fills_columns_of_histories_without_times():
    sequences = encode_histories(list("dcba"), History([], []), History(["a"], [1]), list("abcd"))
    assert sequences.to_lists() == [[3, 2, 1, 0], [], [0], [0, 1, 2, 3]]
    assert sequences.get_column(TIME).tolist() == [UNKNOWN_TIME] * 4 + [SECOND] + [UNKNOWN_TIME] * 4


def test_encode_history_defaults_time_to_later_of_history_and_run():
    times = [([1], None), ([70], None), ([1], 1), (None, 0), (None, None)]
    sequences = encode_histories(*(History(["a"], *pair) for pair in times))
    assert sequences.request_times.tolist() == [50 * SECOND, 70 * SECOND, SECOND, 0, UNKNOWN_TIME]


def test_encode_history_only_sorts_stably_for_run_without_times():
    sequences = encode_histories(History(list("adcb"), [2, 1, 1, 1], 3), end_time=None)
    assert sequences.to_lists() == [[3, 2, 1, 0]]
    assert (sequences.columns, sequences.request_times) == ({}, None)


@pytest.mark.parametrize("end_time", [None, 0])
@pytest.mark.parametrize(
    ("history", "message"),
    [
        (History(["a"], [1, 2]), "1 item.* 2 `times`"),
        (History(["a"], event_types=[]), "0 `event_types`"),
        (History(["a"], "1"), "`times` of type str"),
        (History("ab"), "`items` of type str"),
        (History(["a"], ratings=5), "`ratings` of type int"),
        (History(["a"], ratings=["good"]), "rating 'good'"),
        (History(["a"], ratings=[1e300]), "invalid rating"),
        (History(["a", "b"], [5, 1], 4), "after its `time`, 4"),
        (History(["a"], time="soon"), "time 'soon'"),
    ],
)
def test_encode_history_rejects_invalid_history(history, message, end_time):
    with pytest.raises(SodaError, match=f"user 'u' .*{message}"):
        encode_histories(history, end_time=end_time)
