"""Tests for importing semantic IDs."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from small_log import format_log

from soda_jax import SodaError, prepare
from soda_jax.data.dataset import Dataset

ID_TABLE = pa.table({"id": ["café", "7", "007"], "semantic_id": [[1, 2], [3, 4], [5, 6]]})


def test_prepare_imports_token_and_integer_codes(write_file, tmp_path):
    log = write_file("log.csv", format_log())
    ids = {"7": ["<a_3>", "<B_0>"], "unsold": [9, 9], " café": [1, "2"], "007": ["<a_3>", "<b_0>"]}
    prepare(log, ids=write_file("ids.json", json.dumps(ids))).save(tmp_path / "data")
    stored = Dataset.load(tmp_path / "data")
    assert dict(zip(stored.item_ids, stored.codes.tolist(), strict=True)) == {
        "7": [3, 0],
        "007": [3, 0],
        "café": [1, 2],
    }


def test_prepare_includes_imported_ids_in_fingerprint(write_file):
    log = write_file("log.csv", format_log())
    ids = write_file("ids.json", json.dumps({"7": [1], "007": [2], "café": [3]}))
    assert prepare(log, ids=ids).fingerprint != prepare(log).fingerprint


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ({"7": [1], "007": [2]}, "no ID for 1 of the 3 items, such as 'café'"),
        ({"7": [1], "007": [2], "café": [1, 2]}, "same nonzero length"),
        ({"7": [], "007": [], "café": []}, "same nonzero length"),
        ({"7": [1], "007": [2], "café": [-1]}, "invalid code -1"),
        ({"7": [1], "007": [2], "café": [1.5]}, "invalid code 1.5"),
        ({"7": [1], "007": [2], "café": [10**9]}, "65,535"),
        ([1, 2, 3], "not a .json file like"),
    ],
)
def test_prepare_rejects_invalid_ids_file(run_failing_command, write_file, tmp_path, ids, cause):
    flags = (
        "--interactions",
        write_file("log.csv", format_log()),
        "--ids",
        write_file("ids.json", json.dumps(ids)),
    )
    assert cause in run_failing_command("prepare", *flags, "--out", tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_prepare_imports_ids_from_parquet(write_file, tmp_path):
    log, ids = write_file("log.csv", format_log()), tmp_path / "ids.parquet"
    pq.write_table(ID_TABLE, ids)
    assert prepare(log, ids=ids).codes.tolist() == [[5, 6], [3, 4], [1, 2]]


def test_prepare_rejects_duplicate_item_in_parquet_ids(write_file, tmp_path):
    log, ids = write_file("log.csv", format_log()), tmp_path / "ids.parquet"
    pq.write_table(pa.concat_tables([ID_TABLE] * 2), ids)
    with pytest.raises(SodaError, match="twice"):
        prepare(log, ids=ids)
