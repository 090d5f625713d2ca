"""Tests of the cold-start experiment."""

import contextlib
import dataclasses
import io
import json

import numpy as np
import pytest
from builders import TINY_DEFAULT_GIN, create_small_shop, get_exit_status

from soda_jax.data.dataset import Dataset
from soda_jax.workflows.cold_start import remove_items, select_withheld_items

DATASET = create_small_shop()


def build_arguments(data, out):
    gin_flags = (
        "--gin_file=default.gin",
        f"--gin_file={TINY_DEFAULT_GIN}",
        "--gin.Recipe.validation_users=0",
    )
    return "cold-start", f"--data={data}", f"--out={out}", *gin_flags


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cold_start")


@pytest.fixture(scope="module")
def results(shop_data, output_directory):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert get_exit_status(*build_arguments(shop_data, output_directory), "--json") == 0
    return json.loads(output.getvalue())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("target_fraction", [0.7, 1])
def test_remove_items_leaks_no_removed_or_held_out_event(seed, target_fraction):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, 50)
    events = np.arange(lengths.sum(), dtype=np.int32)  # An item identifies its only event.
    item_ids, user_ids = list(map(str, events)), [f"u{user}" for user in range(50)]
    columns = (
        {"is_target": rng.random(len(events)) < target_fraction} if target_fraction < 1 else {}
    )
    dataset = Dataset(
        item_ids, item_ids, item_ids, user_ids, lengths, events, event_columns=columns
    )
    removed_mask = rng.random(len(item_ids)) < 0.3
    reduced = remove_items(dataset, removed_mask)
    training_items = {int(reduced.item_ids[item]) for item in reduced.training.flatten_events()[1]}
    allowed_items = set(dataset.training.flatten_events()[1]) - set(np.flatnonzero(removed_mask))
    assert training_items
    assert training_items <= allowed_items


def test_cold_start_trains_without_withheld_items(results, output_directory):
    withheld_indices = np.flatnonzero(select_withheld_items(DATASET, 0))
    withheld_items = {DATASET.item_ids[index] for index in withheld_indices}
    known_items = set(Dataset.load(output_directory / "known-data").item_ids)
    assert results["new_items"] == len(withheld_items)
    assert known_items == set(DATASET.item_ids) - withheld_items


def test_cold_start_retrieves_new_items_only_with_positive_epsilon(results):
    assert results["epsilon"]["0.0"]["new"]["recall@10"] == 0
    assert results["epsilon"]["0.5"]["new"]["recall@10"] > 0.1


def test_cold_start_scores_nearest_neighbor_baseline(results):
    assert results["nearest_neighbours"]["all"]["recall@10"] > 0.1


@pytest.mark.usefixtures("results")
def test_cold_start_prints_table_for_finished_experiment(run_command, shop_data, output_directory):
    printed = run_command(*build_arguments(shop_data, output_directory))
    assert "Nearest neighbours" in printed
    assert "Test split by last_item, 400 targets of 400 users" in printed


def test_cold_start_rejects_dataset_without_content(run_failing_command, tmp_path):
    data = tmp_path / "data"
    dataclasses.replace(DATASET, vectors=None, texts=[""] * len(DATASET.texts)).save(data)
    assert "vectors are required" in run_failing_command(*build_arguments(data, tmp_path / "out"))
