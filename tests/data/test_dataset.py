"""Tests for dataset storage and fingerprints."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from soda_jax.data import fingerprints
from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import read_table

FIXTURES = Path(__file__).parents[1] / "fixtures"
HISTORIES = {"u": "cacb", "v": "bd"}


def build_dataset(histories=HISTORIES, item_ids="abcd", **fields):
    events = [item_ids.index(item) for history in histories.values() for item in history]
    dataset = Dataset(
        item_ids=list(item_ids),
        titles=[""] * len(item_ids),
        texts=[""] * len(item_ids),
        user_ids=list(histories),
        lengths=np.array([len(history) for history in histories.values()], np.int64),
        events=np.array(events, np.int32),
    )
    return dataclasses.replace(dataset, **fields)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_fingerprint_matches_released_format(version):
    directory = FIXTURES / f"format_{version}" / "data"
    manifest = json.loads((directory / "data.json").read_text())
    assert Dataset.load(directory).fingerprint == manifest["fingerprint"]


def test_fingerprint_ignores_categories():
    assert build_dataset(categories=list("wxyz")).fingerprint == build_dataset().fingerprint


def test_save_stores_split_offsets_in_released_file_name(tmp_path):
    build_dataset(split_offsets=np.array([[1, 2], [0, 1]])).save(tmp_path)
    assert np.load(tmp_path / "cuts.npy").tolist() == [[1, 2], [0, 1]]
    assert Dataset.load(tmp_path).split_offsets.tolist() == [[1, 2], [0, 1]]


def test_save_stores_categories(tmp_path):
    categories = ["Tea", "", "Pans, Pots", "Tea"]
    build_dataset(categories=categories).save(tmp_path)
    assert read_table(tmp_path / "items.parquet")["category"].to_pylist() == categories
    assert Dataset.load(tmp_path).categories == categories


def test_load_returns_no_categories_without_category_column(tmp_path):
    build_dataset().save(tmp_path)
    assert Dataset.load(tmp_path).categories is None


@pytest.mark.parametrize(
    ("stored", "saved", "expected"),
    [
        (None, list("wxyz"), list("wxyz")),
        (list("wwww"), list("wxyz"), list("wxyz")),
        (list("wwww"), None, list("wwww")),
    ],
)
def test_save_updates_categories_of_same_dataset(tmp_path, stored, saved, expected):
    build_dataset(categories=stored).save(tmp_path)
    build_dataset(categories=saved).save(tmp_path)
    assert Dataset.load(tmp_path).categories == expected


EQUIVALENT_ARGUMENTS = {
    "catalogue_order": {"item_ids": "dbca"},
    "items_without_events": {"item_ids": "xabycdz"},
    "text": {"titles": list("ABCD"), "texts": list("ABCD"), "categories": list("ABCD")},
    "vectors": {"vectors": np.eye(4)},
    "imported_ids": {"codes": np.arange(4)[:, None]},
    "integer_dtypes": {"lengths": np.int32([4, 2]), "events": np.int64([2, 0, 2, 1, 1, 3])},
    "explicit_leave_one_out": {"split_offsets": np.array([[2, 3], [2, 2]])},
}
DIFFERENT_ARGUMENTS = {
    "user_id": {"histories": {"u": "cacb", "w": "bd"}},
    "user_order": {"histories": {"v": "bd", "u": "cacb"}},
    "event_order": {"histories": {"u": "cabc", "v": "bd"}},
    "repeated_item": {"histories": {"u": "caab", "v": "bd"}},
    "swapped_item_ids": {"histories": {"u": "acab", "v": "bd"}},
    "renamed_item": {"histories": {"u": "cacb", "v": "be"}, "item_ids": "abce"},
    "user_boundary": {"histories": {"u": "cac", "v": "bbd"}},
    "validation_offset": {"split_offsets": np.array([[1, 3], [2, 2]])},
    "test_offset": {"split_offsets": np.array([[2, 4], [2, 2]])},
    "empty_log": {"histories": {}},
}


@pytest.mark.parametrize("name", EQUIVALENT_ARGUMENTS)
def test_log_fingerprint_is_equal_for_same_log(name):
    dataset = build_dataset(**EQUIVALENT_ARGUMENTS[name])
    assert dataset.log_fingerprint == build_dataset().log_fingerprint


@pytest.mark.parametrize("name", DIFFERENT_ARGUMENTS)
def test_log_fingerprint_differs_for_different_log(name):
    dataset = build_dataset(**DIFFERENT_ARGUMENTS[name])
    assert dataset.log_fingerprint != build_dataset().log_fingerprint


def test_log_fingerprint_is_independent_of_block_size(monkeypatch):
    expected = build_dataset().log_fingerprint
    monkeypatch.setattr(
        fingerprints,
        "iterate_row_blocks",
        lambda array: (slice(start, start + 2) for start in range(0, len(array), 2)),
    )
    assert build_dataset(item_ids="dbca").log_fingerprint == expected


def test_log_fingerprint_is_unchanged_by_save_and_load(tmp_path):
    build_dataset().save(tmp_path)
    assert Dataset.load(tmp_path).log_fingerprint == build_dataset().log_fingerprint
