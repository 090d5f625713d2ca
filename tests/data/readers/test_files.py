"""Tests for encodings, compression, workbooks, parts, quotes and size limits."""

import bz2
import datetime
import io
import os
import signal
import tempfile
import zipfile
from compression import zstd

import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from small_log import EXPECTED_HISTORIES, ROWS, format_log, get_histories

from soda_jax import SodaError, prepare
from soda_jax.cli.main import main
from soda_jax.data.readers import files, interactions
from soda_jax.data.readers.prepare import prepare_items

ENCODED_LOGS = {
    "unicode.txt": format_log(separator="\t", header="user\titem\tdate").encode("utf-16"),
    "big_endian.csv": ("\ufeff" + format_log()).encode("utf-16-be"),
    "western.csv.bz2": bz2.compress(format_log().encode("cp1252")),
    "log.csv.zst": zstd.compress(format_log().encode()),
}


@pytest.mark.parametrize("name", ENCODED_LOGS)
def test_prepare_decompresses_and_decodes(write_file, monkeypatch, name):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 16)  # The first blocks of cp1252 are ASCII.
    assert get_histories(prepare(write_file(name, ENCODED_LOGS[name]))) == EXPECTED_HISTORIES


def test_prepare_selects_and_joins_workbook_sheets(tmp_path):
    rows = [[user, 7 if x == "7" else x, datetime.date(2024, *day)] for user, x, *day in ROWS]
    header = ["Customer", "SKU", "Date"]
    sheets = {
        "Products": [["SKU", "Name"], [7, 1984]],
        "First": [["Orders"], [], header, *rows[:2]],
        "Second": [header, *rows[2:]],
    }
    workbook = openpyxl.Workbook()
    for name, sheet_rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in sheet_rows:
            sheet.append(row)
    workbook.save(path := tmp_path / "shop.xlsx")
    dataset = prepare(path, path)
    assert get_histories(dataset) == EXPECTED_HISTORIES
    assert dataset.titles == ["1984", "", ""]


def test_prepare_reads_parts_in_natural_order(write_file, tmp_path):
    pq.write_table(pa.table({"user": ["u"], "item": [1]}), tmp_path / "part-1.parquet")
    pyarrow.feather.write_feather(
        pa.table({"user": ["u"], "item": [2.0]}), tmp_path / "part-2.arrow"
    )
    write_file("part-10.csv.gz", "item,user\n03,u\n")
    write_file("_SUCCESS", "done")
    assert get_histories(prepare(tmp_path)) == {"u": ["1", "2", "03"]}
    assert get_histories(prepare(tmp_path / "part-1*")) == {"u": ["1", "03"]}
    write_file("products.csv", "item,title\n1,Pan\n")
    with pytest.raises(SodaError, match="differ in the columns title, user"):
        prepare(tmp_path)


def test_prepare_reads_partition_values_as_columns(tmp_path):
    table = pa.table({"user": ["u", "u"], "item": ["a", "b"], "date": ["2024-01-02", "2024-01-01"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["date"])
    assert get_histories(prepare(tmp_path, where="date > '2024-01-01'")) == {"u": ["a"]}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id,title,brand\n1,"Wok,x\n2,Pot,y\n3,Pan 9",z\n', ['"Wok', "Pot", 'Pan 9"']),
        ('id\ttitle\n1\t"Big" Wok\n2\t"Pan 9"""\n3\t"Pot\n', ['"Big" Wok', 'Pan 9"', '"Pot']),
        ('id,title\n1,"Wok\nlarge, red"\n', ["Wok large, red"]),
    ],
)
def test_prepare_items_distinguishes_stray_quotes_from_quoting(write_file, content, expected):
    assert prepare_items(write_file("items.csv", content)).titles == expected


def build_zip(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", content)
    return file.getvalue()


@pytest.mark.parametrize("name", ["log.csv.gz", "log.zip", "log.xlsx"])
def test_prepare_rejects_expansion_above_limit(write_file, monkeypatch, name):
    monkeypatch.setattr(files, "_MIN_EXPANSION_LIMIT_BYTES", 1000)
    content = "user,item\n" + "u,a\n" * 100_000
    with pytest.raises(SodaError, match="over 100 times its size"):
        prepare(write_file(name, content if name.endswith(".gz") else build_zip(content)))


@pytest.mark.parametrize("value", ["x" * 2_000_000, '"' + "x\n" * 1_100_000 + '"'], ids=len)
def test_prepare_rejects_row_above_limit(write_file, value):
    with pytest.raises(SodaError, match="limit of 2,000,000 bytes"):
        prepare(write_file("log.csv", f"user,item\nu,a\nu,{value}"))


def test_prepare_command_removes_temporary_files_on_sigterm(write_file, monkeypatch, tmp_path):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    received_signals = []

    def send_sigterm(*_):
        assert list(temporary_directory.iterdir())
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(interactions, "_create_log_table", send_sigterm)
    log = write_file("log.csv.gz", format_log())
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: received_signals.append(True))
    try:
        with pytest.raises(SystemExit, match="143"):
            main(["prepare", f"--interactions={log}", f"--out={tmp_path / 'data'}"])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert not list(temporary_directory.iterdir())
    assert received_signals == [True]
