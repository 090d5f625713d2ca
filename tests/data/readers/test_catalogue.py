"""Tests for reading item metadata and vectors."""

import json
import logging

import numpy as np
import pyarrow as pa
import pytest
from small_log import EXPECTED_HISTORIES, format_log, get_histories

from soda_jax import Columns, SodaError, prepare
from soda_jax.data.readers.prepare import prepare_items


@pytest.fixture
def keyed_json_dataset(write_file):
    items = {
        "7": {
            "asin": "B1",
            "title": "Salt &amp; <b>Pepper</b>",
            "brand": "",
            "categories": ["a", "b"],
        },
        "unsold": {"title": "Mill"},
    }
    return prepare(write_file("log.csv", format_log()), write_file("items.json", json.dumps(items)))


def test_prepare_includes_items_of_both_log_and_catalogue(keyed_json_dataset):
    assert keyed_json_dataset.item_ids == ["7", "unsold", "007", "café"]
    assert get_histories(keyed_json_dataset) == EXPECTED_HISTORIES


def test_prepare_cleans_item_text(keyed_json_dataset):
    dataset = keyed_json_dataset
    assert dataset.titles == ["Salt & Pepper", "Mill", "", ""]
    assert dataset.texts == ["title: Salt & Pepper. categories: a, b.", "title: Mill.", "", ""]
    assert dataset.categories == ["a, b", "", "", ""]


CATALOGUE_FORMATS = {
    "clean.csv": 'id,title\n1,"Pan, 12"", red"\n2,茶|Item|Set\n',
    "spark.csv": 'id,title\n1,"Pan, 12\\", red"\n2,茶|Item|Set\n',
    "windows.csv": '\ufeffItems;\r\n;\r\nID;Title\r\n1;Pan, 12", red\r\n;\r\n2;茶|Item|Set\r\n',
    "indexed.csv": ',id,title\n0,1,"Pan, 12"", red"\n1,2,茶|Item|Set\n',
    "literals.json": "{'id': 1, 'title': 'Pan, 12\", red'}\n{'id': 2, 'title': '茶|Item|Set'}\n",
}


@pytest.mark.parametrize("name", CATALOGUE_FORMATS)
def test_prepare_items_reads_every_format(write_file, name):
    dataset = prepare_items(write_file(name, CATALOGUE_FORMATS[name]))
    assert (dataset.item_ids, dataset.titles) == (["1", "2"], ['Pan, 12", red', "茶|Item|Set"])
    assert dataset.counts == {"users": 0, "items": 2, "interactions": 0}


def test_prepare_items_uses_row_indices_as_ids_without_items():
    dataset = prepare_items(None, np.eye(2))
    assert (dataset.item_ids, dataset.vectors.tolist()) == (["0", "1"], [[1, 0], [0, 1]])


def test_prepare_items_does_not_execute_python_literals(write_file, tmp_path):
    line = f"{{'asin': 'a', 'title': open({str(tmp_path / 'ran')!r}, 'w')}}\n"
    with pytest.raises(SodaError, match="Line 1"):
        prepare_items(write_file("meta.json", line))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("items", "vectors", "cause"),
    [
        ("7,A\n007,B\ncafé,C\n", np.ones((2, 4)), "2 vectors for 3 items"),
        ("7,A\n007,B\ncafé,C\n", np.array([[1], [np.nan], [2]]), "NaN or infinity in row 1"),
        ("7,A\n007,B\ncafé,C\n", np.array([{}, {}, {}]), "not a readable .npy"),
        ("7,A\n007,B\n7,C\n", np.ones((3, 4)), "'7' 2 times"),
        ("7,A\n007,B\n", np.ones((2, 4)), "'café'"),
        ("7,A\n007,B\ncafé,C\nTotal,\n", np.ones((4, 4)), "summary row"),
        ("x,A\n", np.ones((1, 4)), "same ids"),
    ],
)
def test_prepare_rejects_invalid_catalogue(
    run_failing_command, write_file, tmp_path, items, vectors, cause
):
    np.save(tmp_path / "vectors.npy", vectors)
    flags = [
        "--interactions",
        write_file("log.csv", format_log()),
        "--items",
        write_file("items.csv", "id,title\n" + items),
    ]
    assert cause in run_failing_command(
        "prepare", *flags, "--vectors", tmp_path / "vectors.npy", "--out", tmp_path / "data"
    )


def test_prepare_items_logs_skipped_and_duplicate_rows(write_file, caplog):
    items = write_file("items.csv", "asin,title\na,Pan\n,\na,Pan\n")
    with caplog.at_level(logging.INFO, "soda_jax"):
        assert prepare_items(items).item_ids == ["a"]
    assert caplog.messages[1:] == [
        "Skipped 1 catalogue row(s) with no id and no text.",
        "Dropped 1 duplicate catalogue row(s).",
    ]


@pytest.mark.parametrize("text_columns", [None, ("title",), ("categories", "title")])
def test_prepare_reads_categories_regardless_of_text_columns(write_file, text_columns):
    rows = "007,A,Dr. Who: TV,x: y", "7,B,Dr. Who: TV,", "café,C,,z", "d,D,Dr. <b>No</b>,"
    items = write_file("items.csv", "\n".join(["id,title,categories,description", *rows]))
    log = write_file("log.csv", format_log())
    dataset = prepare(log, items, columns=Columns(text=text_columns))
    assert dataset.categories == ["Dr. Who: TV", "Dr. Who: TV", "", "Dr. No"]


def test_prepare_items_omits_unselected_categories_from_text(write_file):
    items = write_file("items.json", json.dumps({"a": {"title": "Pan", "genre": "Tea"}}))
    dataset = prepare_items(items, columns=Columns(text=("title",)))
    assert (dataset.texts, dataset.categories) == (["title: Pan."], ["Tea"])


def test_prepare_items_joins_category_columns(write_file):
    items = write_file("items.csv", "id,tags,Category\na,red,Tea\nb,red,\nc,,Tea\nd,,\n")
    assert prepare_items(items).categories == ["Tea, red", "red", "Tea", ""]


@pytest.mark.parametrize("column", ["title", "description"])
@pytest.mark.parametrize(
    ("category_column", "expected"), [("category", ["Tea", ""]), ("stock", ["", ""])]
)
def test_prepare_items_ignores_category_label_in_text(
    write_file, column, category_column, expected
):
    rows = "a,Pan. categories: x.,Tea\nb,Pot. categories: x.,\n"
    items = write_file("items.csv", f"id,{column},{category_column}\n{rows}")
    assert prepare_items(items).categories == expected


def test_prepare_takes_earliest_item_text_from_log(write_file):
    rows = "u,a,3,Late\nu,a,2,Early\nu,a,1,\nu,b,4,\n"
    log = write_file("log.csv", "user,item,time,Description\n" + rows)
    dataset = prepare(log, columns=Columns(text=("Description",)))
    assert (dataset.titles, dataset.texts) == (["Early", ""], ["description: Early.", ""])
    assert prepare(log).texts == ["", ""]


def test_prepare_joins_on_key_with_most_log_items(write_file):
    log = write_file("log.csv", "user,product_id\nu,1\nu,2\n")
    items = write_file("items.csv", "sku,id,name\n2,1.0,Pan\n3,2.0,Pot\n")
    dataset = prepare(log, items)
    assert (dataset.item_ids, dataset.titles) == (["1", "2"], ["Pan", "Pot"])
    assert prepare(log, items, columns=Columns(item_key="sku")).item_ids == ["2", "3", "1"]


def test_prepare_rejects_ambiguous_key(write_file):
    log = write_file("log.csv", "user,product_id\nu,1\nu,2\n")
    items = write_file("items.csv", "sku,id,name\n2,1,Pan\n1,2,Pot\n")
    for read_items in (lambda: prepare(log, items), lambda: prepare_items(items)):
        with pytest.raises(SodaError, match=r"sku and id; choose one with `columns\.item_key`"):
            read_items()


@pytest.mark.parametrize(
    ("columns", "title", "text", "attributes"),
    [
        (Columns(), "Dune", "price: 9. brand: Ace.", {"brand": ["Ace"], "price": ["9"]}),
        (Columns(text=("Film-Title",), attributes=("none",)), "Dune", "Film-Title: Dune.", {}),
        (
            Columns(title="label", attributes=("label",)),
            "DUNE",
            "title: DUNE. price: 9. brand: Ace.",
            {"label": ["DUNE"]},
        ),
    ],
)
def test_prepare_items_selects_title_and_attributes(write_file, columns, title, text, attributes):
    items = write_file("items.csv", "id,Film-Title,label,store,price\n1,Dune,DUNE,Ace,9\n")
    dataset = prepare_items(items, columns=columns)
    assert (dataset.titles, dataset.texts, dataset.attributes) == ([title], [text], attributes)


def test_prepare_items_strips_only_real_markup():
    plain_titles = ["Cap <S> red", "Vec<A>", "Tea&copy &notes; a<b and c>d"]
    html_title = '<X>A</x><br>B<img src="c">&eacute;&#33; &amp <L>'
    dataset = prepare_items(pa.table({"id": list("abcd"), "title": [*plain_titles, html_title]}))
    assert dataset.titles == [*plain_titles, "A B é! & <L>"]


def test_prepare_items_reads_float_lists_as_vectors():
    items = {"id": ["a", "b"], "tag_ids": [[1], [2]], "features": [[0.5, 1.0], [2.0, 3.0]]}
    assert prepare_items(pa.table(items)).vectors.tolist() == [[0.5, 1.0], [2.0, 3.0]]
    assert prepare_items(pa.table(items | {"title": ["A", "B"]})).vectors is None
