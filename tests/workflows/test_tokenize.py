"""Tests of `tokenize`."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import TINY_GIN, create_small_shop, read_semantic_ids

from soda_jax import load_recipe, tokenize
from soda_jax.data.readers.imported_ids import read_ids
from soda_jax.data.strings import Strings

DATASET = create_small_shop()


@pytest.fixture
def export_ids(run_command, trained_run, tmp_path):
    """Return a function that writes the run's IDs under a file name, and returns the path."""

    def write_file(name):
        run_command("tokenize", "--run", trained_run, "--out", tmp_path / name)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("gin_files", [(), ("tiger.gin", TINY_GIN)], ids=["default", "rq-vae"])
def test_tokenize_assigns_distinct_ids_that_follow_clusters(gin_files):
    rng = np.random.default_rng(0)
    clusters = rng.integers(6, size=900)
    vectors = 5 * rng.normal(size=(6, 12))[clusters] + rng.normal(size=(900, 12))
    table = tokenize(vectors=vectors, recipe=load_recipe(*gin_files)).to_pydict()
    ids = np.array(table["semantic_id"])
    assert table["id"] == list(map(str, range(900)))
    assert len(np.unique(ids, axis=0)) == 900
    assert sum(np.bincount(clusters[ids[:, 0] == code]).max() for code in set(ids[:, 0])) > 850


@pytest.mark.parametrize("name", ["ids.json", "ids.parquet"])
def test_tokenize_output_round_trips_through_read_ids(export_ids, trained_run, name):
    actual = read_ids(export_ids(name), Strings(DATASET.item_ids))
    np.testing.assert_array_equal(actual, read_semantic_ids(trained_run))


def test_tokenize_writes_letter_tokens_to_json(export_ids, trained_run):
    tokens = json.loads(export_ids("ids.json").read_text())["P000"]
    assert tokens[1] == f"<b_{read_semantic_ids(trained_run)[0, 1]}>"


def test_tokenize_writes_id_columns_to_parquet(export_ids):
    assert pq.read_table(export_ids("ids.parquet")).column_names == ["id", "semantic_id"]


@pytest.mark.parametrize("name", ["ids.json", "ids.parquet"])
def test_tokenize_rejects_existing_output_file(export_ids, run_failing_command, trained_run, name):
    message = run_failing_command("tokenize", "--run", trained_run, "--out", export_ids(name))
    assert "exists already" in message


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--out=ids.csv"], ".parquet"),
        (["--out=ids.json"], "--items"),
        (["--out=ids.json", "--items=items.csv"], "No text"),
        (["--out=ids.json", "--vectors=v.npy", "--gin_file=letter.gin"], "from interactions"),
        (["--out=ids.json", "--vectors=v.npy", "--run=run"], "other input flags"),
    ],
)
def test_tokenize_rejects_invalid_flags_without_writing(
    run_failing_command, tmp_path, monkeypatch, flags, expected
):
    monkeypatch.chdir(tmp_path)
    np.save("v.npy", DATASET.vectors)
    (tmp_path / "items.csv").write_text("id,title\na,Same\nb,Same\n")
    assert expected in run_failing_command("tokenize", *flags)
    assert not list(tmp_path.glob("ids*"))
