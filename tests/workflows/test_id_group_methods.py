"""End-to-end tests of `rpg.gin` and `id_sets.gin`."""

import signal

import pytest
from builders import create_small_shop
from processes import (
    assert_metrics_close,
    count_metrics_lines,
    start_process,
    wait_for_exit,
    wait_until,
)

from soda_jax import Recommender, train
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.runs.metrics_log import read_metrics
from soda_jax.workflows.cold_start import run_cold_start

SHARED_OVERRIDES = [
    *("EPOCHS=4", "BATCH_SIZE=64", "VectorConfig.dim=13", "Recipe.beam=20", "Soda.start=0.0"),
    "ProductQuantizerConfig.codebook_size=16",
    *("SODA_TAU=1.0", "SODA_BETA=1.0"),  # A steeper loss amplifies the rounding of a mesh.
]
OVERRIDES = {
    "rpg.gin": [
        "ProductQuantizerConfig.groups=6",
        *("ParallelConfig.width=16", "ParallelConfig.mlp_dim=32", "ParallelConfig.layers=1"),
        *("ParallelConfig.max_history=6", "ParallelConfig.temperature=0.1"),
    ],
    "id_sets.gin": [
        "ProductQuantizerConfig.levels=2",
        *("T5Config.width=16", "T5Config.mlp_dim=32", "T5Config.head_dim=8"),
        "GeneratorConfig.max_history=6",
    ],
}


def load_tiny_recipe(gin_file, *overrides):
    overrides = [*SHARED_OVERRIDES, *OVERRIDES[gin_file], *overrides]
    return resolve_recipe([gin_file, "parts/soda.gin"], overrides)


@pytest.fixture(
    scope="module", params=["rpg.gin", pytest.param("id_sets.gin", marks=pytest.mark.slow)]
)
def gin_file(request):
    return request.param


@pytest.fixture(scope="module")
def run(gin_file, shop_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train(shop_data, directory, load_tiny_recipe(gin_file))
    return directory


def test_train_reduces_next_item_and_soda_losses(run):
    first, *_, last = read_metrics(run)
    assert last["next_item"] < first["next_item"]
    assert 0 < last["soda"] < first["soda"]


def test_loaded_run_reproduces_validation(run):
    held_out = HeldOutSet.from_dataset(create_small_shop(), "valid")
    rankings = held_out.rank_items(Recommender(run).searcher, 20, exclude_seen=False)
    expected = read_metrics(run)[-1]["valid_ndcg@10"]
    assert 0 < held_out.score_rankings(rankings)["ndcg@10"] == pytest.approx(expected)


@pytest.mark.slow
def test_train_resumes_on_four_devices_and_matches_one_device(gin_file, run, shop_data, tmp_path):
    overrides = *SHARED_OVERRIDES, *OVERRIDES[gin_file], "MESH={'fsdp': 2, 'tensor': 2}"
    arguments = ["train", f"--data={shop_data}", f"--out={tmp_path}", f"--gin_file={gin_file}"]
    arguments += ["--gin_file=parts/soda.gin", *(f"--gin.{override}" for override in overrides)]
    with start_process(*arguments, device_count=4) as process:
        wait_until(lambda: count_metrics_lines(tmp_path), process)
        process.send_signal(signal.SIGTERM)
        wait_for_exit(process, 128 + signal.SIGTERM)
    assert count_metrics_lines(tmp_path) < count_metrics_lines(run)
    with start_process(*arguments, device_count=4) as process:
        wait_for_exit(process)
    assert_metrics_close(tmp_path, run)


@pytest.mark.slow
def test_rescoring_adds_only_allowed_unseen_items(gin_file, shop_data, tmp_path):
    recipe = load_tiny_recipe(
        gin_file,
        "RECOMMENDER_LOSSES=(@NextItem(), @ItemSoftmax())",
        "Recipe.scorers=(@Decoder(), @ItemHead(), @Successors())",
    )
    train(shop_data, tmp_path, recipe)
    recommender = Recommender(tmp_path)
    history, allowed = recommender.item_ids[:3], recommender.item_ids[:9]
    (result,) = recommender.recommend([history], exclude_seen=True, allow=allowed, temperature=1)
    assert sorted(result.items) == sorted(allowed[3:])


@pytest.mark.slow
def test_cold_start_finds_new_items_only_above_epsilon_zero(gin_file, shop_data, tmp_path):
    recipe = load_tiny_recipe(gin_file, "EPOCHS=20")
    results = run_cold_start(shop_data, tmp_path, recipe, (0.0, 1.0))["epsilon"]
    assert results["0.0"]["new"]["recall@10"] == 0 < results["1.0"]["new"]["recall@10"]
