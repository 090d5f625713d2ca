"""Tests of writing recommendations to a Parquet file."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from soda_jax import Recommendations, SodaError
from soda_jax.data.readers.predictions import read_predictions
from soda_jax.inference.parquet_output import write_recommendations
from soda_jax.inference.results import Explanation

RESULTS = [
    ("u", Recommendations(["a", "b"], [-1.0, -2.0])),
    ("v", Recommendations([], [])),
    ("w", Recommendations(["c"], [-0.5], True)),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "recommendations.parquet"


def test_write_recommendations_writes_long_table_in_row_groups(path, monkeypatch):
    monkeypatch.setattr("soda_jax.inference.parquet_output._ROWS_PER_GROUP", 2)
    assert write_recommendations(iter(RESULTS), path) == 3
    expected = {
        "user": list("uuw"),
        "item": list("abc"),
        "rank": [1, 2, 1],
        "score": [-1, -2, -0.5],
    }
    assert pq.read_table(path).to_pydict() == expected
    assert pq.read_metadata(path).num_row_groups == 2


def test_read_predictions_reads_output_with_times_and_explanations(path):
    result = Recommendations(["a"], [-1.0], False, [Explanation({"b": 0.5}, {})])
    write_recommendations([("u", result)] * 2, path, [None, "2024-01-01"])
    assert pq.read_table(path)["history"].to_pylist() == [[("b", 0.5)]] * 2
    expected = [{"user": "u", "time": time, "items": ["a"]} for time in (None, "2024-01-01")]
    assert read_predictions(path).to_pylist() == expected


def test_write_recommendations_replaces_its_own_output(path):
    for results in (RESULTS, RESULTS[2:]):
        write_recommendations(results, path)
    assert pq.read_table(path)["item"].to_pylist() == ["c"]


def test_write_recommendations_keeps_earlier_output_after_failure(path):
    write_recommendations(RESULTS, path)
    expected = path.read_bytes()
    with pytest.raises(SodaError, match="not valid Unicode"):
        write_recommendations([("\ud800", RESULTS[0][1])], path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [expected]


@pytest.mark.parametrize("is_parquet", [False, True])
def test_write_recommendations_rejects_other_file(path, is_parquet):
    path.write_text("user,item")
    if is_parquet:
        pq.write_table(pa.table({"user": ["u"], "item": ["a"]}), path)
    expected = path.read_bytes()
    with pytest.raises(SodaError, match="something other than recommendations"):
        write_recommendations(RESULTS, path)
    assert path.read_bytes() == expected
