"""Tests for event columns, negative feedback and `where`."""

import logging

import numpy as np
import pyarrow as pa
import pytest
from small_log import get_histories

from soda_jax import Columns, SodaError, prepare

FEEDBACK_LOG = """user,item,time,event,rating,qty
u,a,1,purchase,5,1
u,b,2,view,,0
u,c,3,OrderCancelled,4,2
u,d,4,purchase,2,1
u,e,5,,3,-1
u,f,6,return_visit,0,
"""


def get_negative_items(dataset):
    is_target = dataset.event_columns.get("is_target", np.ones(len(dataset.events), bool))
    return "".join(dataset.item_ids[dataset.events[~is_target]])


def test_prepare_stores_event_columns(write_file):
    dataset = prepare(write_file("log.csv", FEEDBACK_LOG))
    columns = dataset.event_columns
    assert dataset.event_types == ["OrderCancelled", "purchase", "view", "return_visit"]
    assert columns["type"].tolist() == [1, 2, 0, 1, -1, 3]
    assert columns["time"].tolist() == [second * 10**6 for second in range(1, 7)]
    np.testing.assert_array_equal(columns["rating"], [5, np.nan, 4, 2, 3, 0])
    dtypes = {name: column.dtype.name for name, column in columns.items()}
    assert dtypes == {"time": "int64", "type": "int32", "rating": "float32", "is_target": "bool"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "cde"),
        ({"negative_events": ["VIEW"], "min_rating": 1}, "bef"),
        ({"columns": Columns(event="none", rating="none", quantity="none")}, ""),
        ({"split": "last_item"}, ""),
        ({"split": "last_item", "columns": Columns(quantity="qty")}, "e"),
    ],
)
def test_prepare_marks_negative_feedback(write_file, options, expected):
    dataset = prepare(write_file("log.csv", FEEDBACK_LOG), **options)
    assert get_histories(dataset) == {"u": list("abcdef")}
    assert get_negative_items(dataset) == expected
    assert ("is_target" in dataset.event_columns) == bool(expected)


def test_prepare_logs_feedback_and_remedy(write_file, caplog):
    with caplog.at_level(logging.INFO, "soda_jax"):
        prepare(write_file("log.csv", FEEDBACK_LOG))
    assert (
        "rating: 1 event(s) rated below 3 (0 is unrated) stay in histories but are not targets. "
        "To change that, set `min_rating`, or `columns.rating` to none."
    ) in caplog.messages


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([10, 4, 5, 1, 9, 9], "bd"),
        ([1, 0, 0, 0, 1, 1], "bcd"),
        ([2] * 6, ""),
        ([1, 2, 60, 1, 3, 1], ""),
        ([5, 4, 3, 2, 4, 10], "d"),  # The held-out 10 does not change the scale.
    ],
)
def test_prepare_infers_rating_scale_from_training_events(ratings, expected):
    log = pa.table({"user": ["u"] * 6, "item": list("abcdef"), "ts": range(6), "stars": ratings})
    assert get_negative_items(prepare(log)) == expected


ORDERS = """user,item,Order Date,Quantity,code,shipped
u,a,12/20/2010 8:26,10,51,1/25/2011
u,b,2/1/2011 9:00,9,007,12/30/2010
u,c,11/1/2011 0:00,-2,52,
null,d,2/1/2011 9:00,NA,53,
"""


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("quantity > 9 OR code = '7'", "a"),
        ("\"Order Date\" < '2011-11-01' AND shipped < '2011-01-01'", "b"),
        ("code LIKE '5%' AND Quantity * 2 < 0 -- returns", "c"),
    ],
)
def test_prepare_compares_text_columns_by_value_in_where(write_file, where, expected):
    assert get_histories(prepare(write_file("log.csv", ORDERS), where=where)) == {"u": [expected]}


def test_prepare_compares_date_without_its_time_column_in_where(write_file):
    log = write_file("log.csv", "user,item,date,time\nu,a,2024-01-01,9:00\nu,b,2024-01-02,8:00\n")
    assert get_histories(prepare(log, where="date <= '2024-01-01'")) == {"u": ["a"]}


@pytest.mark.parametrize("where", ["ts < '2023-11-15'", "ts < 1700000001"])
def test_prepare_compares_epoch_times_with_dates_and_numbers(write_file, where):
    log = write_file("log.csv", "user,item,ts\nu,a,1700000000\nu,b,1700090000\n")
    assert get_histories(prepare(log, where=where)) == {"u": ["a"]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"where": "item IN (SELECT * FROM 'other.csv')"}, "subquery"),
        ({"where": "true; DROP TABLE raw"}, "one SQL condition"),
        ({"where": "qtyy > 0"}, "Did you mean qty"),
        ({"where": "qty"}, "not a condition"),
        ({"where": "event > 0"}, "cannot be evaluated"),
        ({"where": "qty > 99"}, "No row"),
        ({"negative_events": ["veiw"]}, "Did you mean view"),
        ({"min_rating": 3, "columns": Columns(rating="none")}, "requires the log's rating"),
        ({"columns": Columns(event="none", rating="event")}, "not a number"),
    ],
)
def test_prepare_rejects_invalid_row_options(write_file, options, cause):
    with pytest.raises(SodaError, match=cause):
        prepare(write_file("log.csv", FEEDBACK_LOG), **options)
