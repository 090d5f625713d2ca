"""Tests for reading interaction logs."""

import gzip
import json
import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from small_log import EXPECTED_HISTORIES, ROWS, format_log, get_histories

from soda_jax import Columns, prepare
from soda_jax.data.dataset import Dataset

RECORDS = [
    {"User": user, "Item": item, "Time": 100 * month + day} for user, item, month, day in ROWS
]
LOG_FORMATS = {
    "clean.csv": format_log(),
    "zipped.csv.gz": format_log(),
    "glob[1].csv": format_log(),
    "windows.csv": "\ufeff"
    + format_log("User ID;Item ID;Date", "{day:02}.{month:02}.2024", ";", "\r\n"),
    "american.csv": format_log(time="{month}/{day}/24 1:05 PM"),
    "epoch.tsv": format_log(
        "user_id:token\titem_id:token\ttimestamp:float", "{month}{day:02}0000000000", "\t"
    ),
    "zoned.csv": format_log(time="2024-{month:02}-{day:02}T10:00:00+02:00"),
    "titled.csv": "Orders export\n\n" + format_log() + "\n,,\n",
    "padded_title.csv": "Orders export,,\n,,\n" + format_log(),
    "spaces.csv": format_log("user_id, item_id, timestamp", separator=", "),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json.gz": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
    "letter.json": json.dumps(EXPECTED_HISTORIES),
    "indented.json": json.dumps(EXPECTED_HISTORIES, indent=2),
    "cjk.csv": format_log(time="2024年{month}月{day}日"),
    "offset.csv": format_log(time="2024-{month:02}-{day:02} 10:00:00 -0500"),
    "short_year.csv": format_log(time="{day:02}.{month:02}.24"),
    "two_columns.csv": format_log("user,item,Date,Time", "{month}/{day}/2024,9:30 PM"),
    "decimal_comma.csv": format_log("user;item;time", "45{month}{day:02},25", ";"),
    "thousands.csv": format_log("user;item;time", "1.70{month}.0{day:02}.000", ";"),
    "line_ends.csv": format_log(newline="\r\n").replace("\r\n", "\n  \n", 2),
    "joined.csv": format_log().replace("\nu2", "\n\ufeffuser_id,item_id,timestamp\nu2"),
    "wrapped.csv": "Product\n" + format_log('"User\nID","Item\nID",Time'),
    "spaced.txt": format_log("user item time", separator=" "),
    "sequences.txt": "u1 7 007 café\r\n\r\nu2 007 7\r\n",
    "colons.seq": "\ufeffu1: 7, 007, café\nu2: 007, 7\n",
    "sasrec.txt": "u1 7\nu1 007\nu2 007\nu1 café\nu2 7\n",
}


@pytest.mark.parametrize("name", LOG_FORMATS)
def test_prepare_reads_every_log_format(write_file, name):
    assert get_histories(prepare(write_file(name, LOG_FORMATS[name]))) == EXPECTED_HISTORIES


def test_prepare_reads_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "log.parquet")
    assert get_histories(prepare(tmp_path / "log.parquet")) == EXPECTED_HISTORIES


@pytest.mark.parametrize("create_table", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_prepare_reads_in_memory_tables(create_table):
    items = [{"id": "7", "title": "Mill", "price": 2.5}, {"id": "007", "price": float("nan")}]
    dataset = prepare(create_table(RECORDS), create_table(items))
    assert get_histories(dataset) == EXPECTED_HISTORIES
    assert dataset.texts == ["title: Mill. price: 2.5.", "", ""]


def test_prepare_ignores_pandas_index_and_float_cast(tmp_path):
    frame = pd.DataFrame({"user": "u", "item": [8, None, 7, 9]}).dropna()
    frame.to_parquet(tmp_path / "log.parquet")
    for log in (frame, tmp_path / "log.parquet"):
        assert get_histories(prepare(log)) == {"u": ["8", "7", "9"]}


RATINGS = [("1", "20", "4", "881250949"), ("1", "10", "3.5", "881250948")]


@pytest.mark.parametrize(
    ("log_name", "header", "separator", "items_name", "items"),
    [
        ("ratings.dat", "", "::", "movies.dat", "10::Léon::Crime\n".encode("latin-1")),
        ("ratings.txt", "", " ", "movies.dat", "10::Léon::Crime\n"),
        (
            "u.data",
            "",
            "\t",
            "u.item",
            ("10|Léon|01-Jan-1994||url" + "|0" * 6 + "|1" + "|0" * 12).encode("latin-1"),
        ),
        (
            "ml.inter",
            "user_id:token\titem_id:token\trating:float\ttimestamp:float\n",
            "\t",
            "ml.item",
            'item_id:token\tmovie_title:token_seq\tclass:token_seq\n10\tLéon\tCrime\n3\t"\t\n',
        ),
    ],
)
def test_prepare_reads_movielens_and_recbole(
    write_file, log_name, header, separator, items_name, items
):
    log = write_file(log_name, header + "".join(separator.join(row) + "\n" for row in RATINGS))
    dataset = prepare(log, write_file(items_name, items))
    assert get_histories(dataset) == {"1": ["10", "20"]}
    assert dataset.texts[0] == "title: Léon. categories: Crime."


@pytest.mark.parametrize("ids", ["A2IBPI20UZIR0U,B00004Y2UT", "B00004Y2UT,A2IBPI20UZIR0U"])
def test_prepare_detects_amazon_ratings_column_order(write_file, ids):
    dataset = prepare(write_file("ratings.csv", f"{ids},5.0,1393545600\n"))
    assert get_histories(dataset) == {"A2IBPI20UZIR0U": ["B00004Y2UT"]}


def test_prepare_sorts_mixed_epoch_units(write_file):
    rows = "u,d,1700000003\nu,c,1700000002000\nu,b,1700000001000000\nu,a,0\n"
    assert get_histories(prepare(write_file("log.csv", "user,item,time\n" + rows))) == {
        "u": list("abcd")
    }


@pytest.mark.parametrize(
    ("header", "values", "time_column", "expected"),
    [
        ("date,click_ts", "20240102,1704157200000", None, "2024-01-02T01:00"),
        ("event_date,event_time", "2024-01-02 00:00:00,1:30 PM", None, "2024-01-02T13:30"),
        ("eventdate,timeframe", "2024-01-02,60000", None, "2024-01-02T00:01"),
        ("date,hour", "2024-01-02,7", None, "2024-01-02T07:00"),
        ("date,signup_time,watch_time", "2024-01-02,2020-05-05 10:00,3:20", None, "2024-01-02"),
        ("day,clock", "2024-01-02,9:05", "day,clock", "2024-01-02T09:05"),
        ("ts", "1704157200000001999", None, "2024-01-02T01:00:00.000001"),
        ("ts", "2024-01-02T03:00:00+02:00", None, "2024-01-02T01:00"),
    ],
)
def test_prepare_stores_most_precise_time(write_file, header, values, time_column, expected):
    log = write_file("log.csv", f"user,item,{header}\nu,a,{values}\n")
    times = prepare(log, columns=Columns(time=time_column)).event_columns["time"]
    assert times.tolist() == [np.datetime64(expected, "us").astype(int)]


def test_prepare_normalizes_float_ids_and_skips_guests(write_file, caplog):
    rows = "5.0,1.0\n5,01\n,x\nNone,x\n NULL ,x\nNan,1.05\n"
    with caplog.at_level(logging.INFO, "soda_jax"):
        dataset = prepare(write_file("log.csv", "user,item\n" + rows))
    assert get_histories(dataset) == {"5": ["1", "01"], "Nan": ["1.05"]}
    assert "x" not in dataset.item_ids
    assert "Skipped 3 row(s) without a user in user." in caplog.messages


def test_prepare_parses_month_and_year_as_date(write_file):
    log = write_file("log.csv", "user;item;date\nu;b;1.2024\nu;a;12.2023\n")
    assert get_histories(prepare(log)) == {"u": ["a", "b"]}


def test_prepare_applies_column_and_time_format_flags(run_command, write_file, tmp_path):
    log = write_file("log.csv", "who,what,when\nu,a,01/02/2024\nu,b,02/01/2024\n")
    columns = [
        "--user_column=who",
        "--item_column=what",
        "--time_column=when",
        "--time_format=%d/%m/%Y",
    ]
    output = run_command(
        "prepare", "--interactions", log, *columns, "--out", tmp_path / "data", "--json"
    )
    assert json.loads(output) == {"users": 1, "items": 2, "interactions": 2}
    assert get_histories(Dataset.load(tmp_path / "data")) == {"u": ["b", "a"]}


def test_prepare_merges_integer_and_string_json_ids(write_file):
    content = '{"user": "u", "item": 7, "event": ["x"]}\n{"user": "u", "item": "7"}\n'
    assert get_histories(prepare(write_file("mixed.jsonl", content))) == {"u": ["7", "7"]}


def test_prepare_preserves_row_order_with_rowid_column(write_file):
    content = "rowid,row_id_,user,item,time\n9,1,u,'a',1\n10,2,u,'b',1\n"
    dataset = prepare(write_file("rowid.csv", content), split="last_item")
    assert get_histories(dataset) == {"u": ["'a'", "'b'"]}


def test_prepare_unquotes_values_after_many_unquoted_rows(write_file):
    content = "user,item\n" + "u,a\n" * 30_000 + 'u,"a"\n'
    assert prepare(write_file("late.csv", content)).item_ids == ["a"]


def test_prepare_preserves_uuid_case(write_file):
    uuid = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"
    assert prepare(write_file("uuid.jsonl", json.dumps({"user": "u", "item": uuid}))).item_ids == [
        uuid
    ]


INVALID_LOGS = {
    "dates.jsonl": ('{"user": "u", "item": "a", "date": "01-02-2024"}\n' * 2, "match both"),
    "empty.csv": ("", "is empty"),
    "header.csv": ("user,item\n", "no interactions"),
    "unnamed.csv": ("who,item\nu,a\n", "--user_column"),
    "two_user_columns.csv": ("user_id,customer_id,item\nu,c,a\n", "user_id and customer_id"),
    "untimed.csv": ("user,item,when\nu,a,3\n", "--time_column"),
    "blank.csv": ("user,item\nu,a\nu,\n", "data row 2"),
    "dates.csv": ("user,item,date\nu,a,01/02/2024\nu,b,02/01/2024\n", "match both"),
    "time.csv": ("user,item,date\nu,a,2024-01-02\nu,b,soon\n", "'soon'"),
    "ragged.csv": ("user,item,time\nu,a,1\nu,b,2,3\nu,c,4\n", "3 fields near line 3"),
    "truncated_row.csv": ("Orders\nuser,item,time\nu,a,1\nu,b", "3 fields near line 4"),
    "truncated_time.csv": ("user,item,time\nu,a,1700000000\nu,b,17000", "is truncated"),
    "truncated.csv.GZ": (gzip.compress(format_log().encode())[:-12], "is truncated"),
    "truncated.jsonl": ('{"user": "u", "item": "a"}\n{"user": "u", "it', "not a readable table"),
    "truncated.zip": (b"PK\x03\x04", "zip archive"),
    "quote.csv": ('user,item\nu,a\nu,"b\nu,c\n', "unclosed quote near line 3"),
    "rounded.csv": ("user,item\nu,9.78031E+12\n", "rounded"),
    "rounded.jsonl": ('{"user": "u", "item": 123456789012345678901234}\n', "rounded"),
    "year_first.csv": ("user,item,date\nu,a,24/03/01\nu,b,23/12/13\n", "%y/%m/%d"),
    "mixed_years.csv": ("user,item,date\nu,a,21/03/24\nu,b,21/02/2024\n", "data row 2"),
    "separators.csv": ("user,item,time\nu,a,999\nu,b,1.200\n", "thousands"),
    "nested.jsonl": ('{"user": "u", "item": ["a", "b"]}\n', "lists or objects"),
    "by_column.json": ('{"user": ["u"], "item": ["a"]}', "one object per row"),
    "headerless.csv": ("1,5,1700000000\n", "no header"),
    "headerless.txt": ("1 5 1700000000\n1 6 1700000001\n", "add a header"),
    "utf16_without_bom.csv": ("user,item\nu,a\n".encode("utf-16-le"), "UTF-8"),
    "sheet.xlsx": (b"PK", "not a readable workbook"),
    "hours.csv": ("user,item,date,time\nu,a,2024-01-02,900\n", "finer times in time"),
    "clocks.csv": ("user,item,date,time,end_time\nu,a,2024-01-02,9:00,9:30\n", "'date,time'"),
    "ratings.txt": ("1 51 4\n2 52 5\n", "looks like ratings"),
    "lists.inter": ("user_id\titem_id_list:token_seq\titem_id\n1\t2 3\t4\n", "item_id_list"),
    "guests.csv": ("user,item\nNULL,b\n", "no value in user"),
    "truncated.json": ('{"u": [1, 2', "not readable JSON"),
    "duplicate_key.json": ('{"u": [1], "u": [2]}', "duplicate key"),
}


@pytest.mark.parametrize("name", INVALID_LOGS)
def test_prepare_rejects_invalid_interactions_file(run_failing_command, write_file, tmp_path, name):
    content, cause = INVALID_LOGS[name]
    assert cause in run_failing_command(
        "prepare", "--interactions", write_file(name, content), "--out", tmp_path / "data"
    )
    assert [path.name for path in tmp_path.iterdir()] == [name]
