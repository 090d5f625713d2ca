"""Tests of the three protocols against Python loops."""

import dataclasses

import builders
import numpy as np
import pytest

from soda_jax.data.dataset import Dataset
from soda_jax.data.protocols import split_dataset
from soda_jax.data.splits import find_time_boundaries
from soda_jax.errors import SodaError


def create_dataset(log):
    labels = [str(item) for item in range(builders.ITEM_COUNT)]
    user_ids = [str(user) for user in range(len(log))]
    return Dataset(
        labels, labels, labels, user_ids, log.lengths, log.events, event_columns=log.columns
    )


def list_targets(dataset, split):
    histories, targets, users = dataset.get_holdout(split)
    return list(zip(users, map(sorted, histories.to_lists()), targets.to_lists(), strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_split_by_time_holds_out_every_later_basket(seed):
    log = builders.create_timed_log(60, 25, seed)
    dataset, times = split_dataset(create_dataset(log)), np.sort(log.columns["time"]) / 10**6
    valid_start, test_start = times[-2 * (len(times) // 10)], times[-(len(times) // 10)]
    assert dataset.protocol == "time"
    assert len(dataset.training.events) == np.sum(times < valid_start)
    assert len(dataset.get_known_events("valid").events) == np.sum(times < valid_start)
    assert len(dataset.get_known_events("test").events) == np.sum(times < test_start)
    for split, start, end in (("valid", valid_start, test_start), ("test", test_start, np.inf)):
        expected, request_times = [], []
        for user, events in enumerate(builders.list_events(log)):
            for time in sorted({event.time for event in events if start <= event.time < end}):
                history = sorted(event.item for event in events if event.time < time)
                items = {event.item for event in events if event.time == time and event.is_target}
                if history and items:
                    expected.append((user, history, sorted(items)))
                    request_times.append(time * 10**6)
        assert list_targets(dataset, split) == expected != []
        assert dataset.get_holdout(split).histories.request_times.tolist() == request_times


@pytest.mark.parametrize("counts", [(1, 1, 98), (98, 1, 1), (1, 98, 1), (50, 25, 25)])
def test_find_time_boundaries_leaves_no_period_empty(counts):
    assert find_time_boundaries(np.repeat([1, 2, 3], counts)) == (2, 3)


def test_last_item_keeps_file_order_and_hides_times():
    log = builders.create_timed_log(20, 9)
    log = dataclasses.replace(log, columns={"time": log.columns["time"]})
    dataset = split_dataset(create_dataset(log), "last_item")
    untimed = create_dataset(dataclasses.replace(log, columns={}))
    assert (dataset.log.columns, dataset.fingerprint) == ({}, untimed.fingerprint)
    expected = [[items[-1]] for items in log.to_lists() if len(items) >= 3]
    assert dataset.get_holdout("test").targets.to_lists() == expected


def test_last_item_skips_negative_feedback():
    log = builders.create_sequences([[1, 2, 3, 4, 5], [6, 7, 8]])
    columns = {"is_target": np.array([1, 1, 0, 1, 0, 1, 1, 0], bool)}
    dataset = split_dataset(create_dataset(dataclasses.replace(log, columns=columns)))
    assert dataset.training.to_lists() == [[1], [6, 7, 8]]
    assert list_targets(dataset, "valid") == [(0, [1], [2])]
    assert list_targets(dataset, "test") == [(0, [1, 2, 3], [4])]


@pytest.mark.parametrize("length", [2, 3])
def test_short_sessions_without_times_are_split_by_user(length, tmp_path):
    log = builders.create_sequences([range(length)] * 500)
    split_dataset(create_dataset(log)).save(tmp_path)
    dataset = Dataset.load(tmp_path)
    groups = [np.flatnonzero(dataset.training.lengths)]
    groups += [np.unique(dataset.get_holdout(split).users) for split in ("valid", "test")]
    assert dataset.protocol == "user"
    assert sorted(np.concatenate(groups)) == list(range(500))
    assert [len(group) for group in groups] == pytest.approx([400, 50, 50], abs=25)


@pytest.mark.parametrize(
    ("protocol", "boundaries", "expected"),
    [("date", None, "choose from"), ("time", None, "no times"), ("last_item", (1, 2), "omit one")],
)
def test_split_dataset_rejects_contradictions(protocol, boundaries, expected):
    with pytest.raises(SodaError, match=expected):
        split_dataset(create_dataset(builders.create_random_log(5, 5)), protocol, boundaries)


def test_load_restores_event_columns_and_attributes(tmp_path):
    dataset = split_dataset(create_dataset(builders.create_timed_log(20, 9)))
    attributes = {"../brand": ["a"] * builders.ITEM_COUNT}
    dataclasses.replace(dataset, attributes=attributes, event_types=["buy"]).save(tmp_path)
    loaded = Dataset.load(tmp_path)
    assert (loaded.attributes, loaded.event_types) == (attributes, ["buy"])
    np.testing.assert_equal(dict(loaded.event_columns), dict(dataset.event_columns))


def test_load_rejects_changed_times(tmp_path):
    dataset = split_dataset(create_dataset(builders.create_timed_log(20, 9)))
    dataset.save(tmp_path)
    np.save(tmp_path / "event_time.npy", dataset.event_columns["time"] + 1)
    with pytest.raises(SodaError, match="corrupt"):
        Dataset.load(tmp_path)


def test_held_out_event_type_changes_no_training_index():
    log = builders.create_sequences([range(10)])
    columns = {"time": np.arange(10), "type": np.array([1, 2, -1, 1, 1, 1, 1, 1, 1, 0], np.int32)}
    dataset = create_dataset(dataclasses.replace(log, columns=columns))
    dataset = split_dataset(dataclasses.replace(dataset, event_types=["add", "buy", "view"]))
    assert dataset.event_types == ["buy", "view", "add"]
    assert dataset.event_columns["type"].tolist() == [0, 1, -1, 0, 0, 0, 0, 0, 0, 2]
