"""Tests of the splits by last item, by time and by user."""

import dataclasses

import numpy as np
import pytest

from soda_jax import SodaError
from soda_jax.data.events import IS_TARGET, TIME
from soda_jax.data.sequences import Sequences
from soda_jax.data.splits import (
    get_events_before,
    get_holdout,
    split_by_last_item,
    split_by_time,
    split_by_user,
)

LOG = Sequences.from_lists([[1, 2, 3, 4], [5, 6], [7, 8, 9]], "uvw")
TIMED_LOG = dataclasses.replace(
    Sequences.from_lists([[1, 3, 2, 2, 4, 5, 6], [7, 8, 9]], "uv"),
    columns={
        TIME: np.array([0, 10, 10, 10, 15, 20, 20, 20, 20, 25]),
        IS_TARGET: np.array([1, 1, 1, 1, 0, 1, 0, 1, 1, 1], bool),
    },
)


def test_get_events_before_copies_no_held_out_event():
    training = get_events_before(LOG, split_by_last_item(LOG), "valid")
    assert training.to_lists() == [[1, 2], [5, 6], [7]]
    assert training.events.tolist() == [1, 2, 5, 6, 7]


@pytest.mark.parametrize(
    ("split", "expected_histories", "expected_targets"),
    [("valid", [[1, 2], [7]], [[3], [8]]), ("test", [[1, 2, 3], [7, 8]], [[4], [9]])],
)
def test_split_by_last_item_holds_out_last_two_events(split, expected_histories, expected_targets):
    histories, targets, users = get_holdout(LOG, split_by_last_item(LOG), split)
    assert (histories.to_lists(), targets.to_lists()) == (expected_histories, expected_targets)
    assert users.tolist() == [0, 2]


def test_split_by_last_item_skips_negative_feedback():
    target_mask = np.array([1, 1, 1, 0, 1, 1, 1, 1, 0], bool)
    log = dataclasses.replace(LOG, columns={IS_TARGET: target_mask})
    assert split_by_last_item(log).tolist() == [[1, 2], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("valid", ([[1]], [[2, 3]], [10])),
        ("test", ([[1, 3, 2, 2, 4], [7, 8]], [[5], [9]], [20, 25])),
    ],
)
def test_split_by_time_holds_out_distinct_positive_items_of_baskets(split, expected):
    histories, targets, _ = get_holdout(TIMED_LOG, split_by_time(TIMED_LOG, (10, 20)), split)
    assert (histories.to_lists(), targets.to_lists(), histories.request_times.tolist()) == expected


def test_split_by_user_holds_out_disjoint_tenths_of_users():
    log = Sequences.from_lists([[1, 2]] * 2000, map(str, range(2000)))
    offsets = split_by_user(log)
    valid, test = (get_holdout(log, offsets, split).users for split in ("valid", "test"))
    training = np.flatnonzero(get_events_before(log, offsets, "valid").lengths)
    assert sorted([*training, *valid, *test]) == list(range(2000))
    assert [len(valid), len(test)] == pytest.approx([200, 200], abs=40)


def test_get_holdout_rejects_unknown_split():
    with pytest.raises(SodaError, match="`split` is 'train'"):
        get_holdout(LOG, split_by_last_item(LOG), "train")
