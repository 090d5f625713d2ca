"""Tests for filtering, splitting, logging and saving in `prepare`."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
from small_log import EXPECTED_HISTORIES, format_log, get_histories

from soda_jax import SodaError, prepare
from soda_jax.data.columns import Columns
from soda_jax.data.dataset import Dataset


def test_prepare_logs_read_and_dropped_counts(write_file, caplog):
    log, items = (
        write_file("log.csv", format_log() + ",,\n"),
        write_file("items.csv", "id,name\n7,A\n007,B\n"),
    )
    with caplog.at_level(logging.INFO, "soda_jax"):
        prepare(log, items, min_count=2)
    assert {record.levelno for record in caplog.records} == {logging.INFO}
    assert caplog.messages[:-1] == [
        f"Read 5 interactions from {log}: users from user_id, items from item_id, "
        "times from timestamp as ISO 8601.",
        "Skipped 1 empty row(s).",
        f"Read 2 items from {items}: ids from id, text from name.",
        f"{items} lacks 1 of the log's 3 items, such as 'café'; they are included without text.",
        "`min_count`=2 dropped 0 users, 1 items and 1 interactions.",
    ]


def test_prepare_prints_nothing(write_file, capfd):
    prepare(write_file("log.csv", format_log() + ",,\n"), min_count=2)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "format_times",
    [
        lambda days: days,
        lambda days: days.strftime("%d/%m/%Y"),
        lambda days: days.strftime("%Y%m%d"),
        lambda days: days.as_unit("ms").asi8,
    ],
)
def test_prepare_splits_events_at_split_dates(format_times, tmp_path):
    rng = np.random.default_rng(0)
    users, days = rng.integers(40, size=200), rng.integers(30, size=200)
    times = format_times(pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))
    log = pd.DataFrame({"user": users, "item": days, "time": times})
    prepare(log, split_dates=["2024-01-21", "2024-01-26"]).save(tmp_path / "data")
    dataset = Dataset.load(tmp_path / "data")
    item_days = np.array(list(dataset.item_ids), int)
    assert sorted(item_days[dataset.training.items()]) == sorted(days[days < 20])
    for split, start, end in (("valid", 20, 25), ("test", 25, 30)):
        expected_baskets = {
            (str(user), day)
            for user, day in zip(users, days, strict=True)
            if start <= day < end and days[users == user].min() < day
        }
        holdout = dataset.get_holdout(split)
        target_days = item_days[holdout.targets.items()]
        baskets = zip(dataset.user_ids[holdout.users], target_days, strict=True)
        assert sorted(baskets) == sorted(expected_baskets)


def test_prepare_writes_same_bytes_for_any_row_order(tmp_path):
    rng = np.random.default_rng(0)
    names = "user", "item", "time", "event", "rating", "quantity", "note"
    log = pd.DataFrame({name: rng.integers(-1, 5, size=300) for name in names})
    for name, rows in (("first", log), ("second", log.sample(frac=1, random_state=0))):
        prepare(rows, columns=Columns(text=("note",))).save(tmp_path / name)
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("first", "second")
    )
    assert "event_is_target.npy" in first
    assert first == second


@pytest.mark.parametrize(
    ("dates", "time_column", "cause"),
    [
        (["2024-02-01"], None, "provide two"),
        (["2024-03-01", "2024-02-01"], None, "earlier date first"),
        (["01/02/2024", "2024-03-01"], None, "such as 2024-01-31"),
        (["2025-02-01", "2025-03-01"], None, "change `split_dates`"),
        (["2024-02-01", "2024-03-01"], "none", "no time column"),
    ],
)
def test_prepare_rejects_invalid_split_dates(write_file, dates, time_column, cause):
    with pytest.raises(SodaError, match=cause):
        prepare(
            write_file("log.csv", format_log()),
            columns=Columns(time=time_column),
            split_dates=dates,
        )


@pytest.fixture
def filtered_dataset(write_file, tmp_path):
    histories = {"u": ["a", "b"], "v": ["b", "a", "c"], "w": ["c", "d"]}
    items = write_file("items.csv", "id,title,genre\nd,D,z\nb,B,x\nc,C,y\na,A,w\n")
    np.save(vectors := tmp_path / "vectors.npy", np.arange(4)[:, None])
    return prepare(write_file("log.json", json.dumps(histories)), items, vectors, min_count=2)


def test_prepare_applies_min_count_until_convergence(filtered_dataset):
    assert get_histories(filtered_dataset) == {"u": ["a", "b"], "v": ["b", "a"]}


def test_prepare_aligns_item_fields_after_min_count(filtered_dataset):
    assert filtered_dataset.titles == ["B", "A"]
    assert filtered_dataset.categories == ["x", "w"]
    assert filtered_dataset.vectors.tolist() == [[1], [3]]


@pytest.fixture
def prepare_arguments(write_file, tmp_path):
    log = write_file("log.csv", format_log())
    return "prepare", "--interactions", log, "--out", tmp_path / "data"


def test_prepare_is_idempotent(run_command, prepare_arguments):
    assert run_command(*prepare_arguments) == run_command(*prepare_arguments)


def test_prepare_does_not_overwrite_different_dataset(
    run_command, run_failing_command, prepare_arguments, tmp_path
):
    run_command(*prepare_arguments)
    message = run_failing_command(*prepare_arguments, "--time_column=none")
    assert "already holds" in message
    assert "--out" in message
    assert get_histories(Dataset.load(tmp_path / "data")) == EXPECTED_HISTORIES
