"""Tests of `train` with a recipe that alternates: schedule, resuming and failures."""

import dataclasses
import itertools
import json
import logging

import numpy as np
import pytest
from builders import (
    SODA_GIN,
    TINY_GIN,
    assert_same_metrics,
    assert_same_models,
    create_small_shop,
    load_tiny_default,
    read_semantic_ids,
    train_on_dataset,
)

from soda_jax import Recommender, SodaError, evaluate, load_recipe, train
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.io.arrays import load_arrays
from soda_jax.runs.metrics_log import read_best_validation, read_metrics
from soda_jax.training.checkpoint_policy import CheckpointPolicy
from soda_jax.training.validation import ValidationResult, Validator

EMBEDDING_NAME = "backbone.t5.token_embedder.embedding"


def read_recommender_epochs(run):
    return [line for line in read_metrics(run) if line["phase"] == "recommender"]


def raise_interrupt(_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def validation_results(trained_run):
    return evaluate(Recommender(trained_run), "valid")


@pytest.fixture
def assert_run_unchanged(trained_run):
    expected = read_metrics(trained_run)
    yield
    assert read_metrics(trained_run) == expected


def test_train_pretrains_alternates_and_fine_tunes(trained_run):
    alternation = [("tokenizer", 1), ("recommender", 1)] * 4
    expected = [*[("tokenizer", 0)] * 10, *alternation, ("recommender", 2)]
    assert [(line["phase"], line["stage"]) for line in read_metrics(trained_run)] == expected


def test_train_counts_epochs_across_stages(trained_run):
    assert [line["epoch"] for line in read_recommender_epochs(trained_run)] == [1, 2, 3, 4, 5]


def test_train_uses_all_training_targets_in_every_epoch(trained_run):
    example_counts = {line["examples"] for line in read_recommender_epochs(trained_run)}
    assert example_counts == {np.sum(create_small_shop().lengths - 3)}


def test_train_omits_soda_loss_in_fine_tuning(trained_run):
    assert ["soda" in line for line in read_recommender_epochs(trained_run)] == [True] * 4 + [False]


def test_train_reassigns_ids_after_tokenizer_epochs(trained_run):
    assert any(line.get("changed_ids") for line in read_metrics(trained_run))


def test_train_writes_tokenizer_health_and_tensorboard_events(trained_run):
    assert len(json.loads((trained_run / "tokenizer_health.json").read_text())) == 2
    assert any((trained_run / "tensorboard").glob("events.*"))


def test_train_exports_best_model(trained_run, validation_results):
    best_score = max(line.get("valid_ndcg@10", 0) for line in read_metrics(trained_run))
    assert read_best_validation(trained_run)["valid_ndcg@10"] == best_score
    assert validation_results["ndcg@10"] == pytest.approx(best_score)


def test_trained_model_outperforms_popularity(validation_results):
    assert validation_results["recall@10"] > 2 * validation_results["popularity"]["recall@10"]


@pytest.mark.parametrize("has_vectors", [True, False])
def test_train_is_independent_of_test_targets(tiny_recipe, trained_run, tmp_path, has_vectors):
    dataset, reference_run = create_small_shop(), trained_run
    if not has_vectors:
        dataset = dataclasses.replace(dataset, vectors=None, texts=[""] * len(dataset.texts))
        reference_run = train_on_dataset(dataset, tmp_path / "reference", tiny_recipe)
    events, test_indices = dataset.events.copy(), np.cumsum(dataset.lengths) - 1
    events[test_indices] = (events[test_indices] + 101) % len(dataset.item_ids)
    run = train_on_dataset(dataclasses.replace(dataset, events=events), tmp_path, tiny_recipe)
    assert_same_models(run, reference_run)


@pytest.mark.parametrize("interrupted_line", [4, 11, 15, 19])
def test_train_resumes_bit_identically_mid_epoch(
    shop_data, tiny_recipe, trained_run, tmp_path, monkeypatch, interrupted_line
):
    lines, step_counter = [], itertools.count()

    def record_and_interrupt(line):
        lines.append(line)
        if len(lines) == interrupted_line:
            raise KeyboardInterrupt

    def should_save(_, force=False):
        return force or (len(lines) == interrupted_line - 1 and next(step_counter) == 2)

    monkeypatch.setenv("SODA_JAX_CHECKPOINT_SECONDS", "0")  # One step in each call.
    monkeypatch.setattr(CheckpointPolicy, "should_save", should_save)
    with pytest.raises(KeyboardInterrupt):
        train(shop_data, tmp_path, tiny_recipe, metrics_callback=record_and_interrupt)
    with pytest.raises(SodaError, match="not finished"):
        Recommender(tmp_path)
    train(shop_data, tmp_path, tiny_recipe, metrics_callback=record_and_interrupt)
    assert len(lines) == len(read_metrics(trained_run)) + 1
    assert_same_models(tmp_path, trained_run)
    assert_same_metrics(tmp_path, trained_run)


@pytest.mark.usefixtures("assert_run_unchanged")
def test_train_skips_finished_run(shop_data, tiny_recipe, trained_run, caplog):
    with caplog.at_level(logging.INFO, "soda_jax"):
        train(shop_data, trained_run, tiny_recipe)
    assert "finished training already" in caplog.text


@pytest.mark.usefixtures("assert_run_unchanged")
def test_train_rejects_resuming_with_other_settings(shop_data, tiny_recipe, trained_run):
    with pytest.raises(SodaError, match=r"Recipe\.seed = 0, not 1"):
        train(shop_data, trained_run, dataclasses.replace(tiny_recipe, seed=1))


@pytest.mark.usefixtures("assert_run_unchanged")
def test_train_rejects_resuming_with_another_class_of_the_same_name(
    shop_data, tiny_recipe, trained_run, tmp_path
):
    manifest = json.loads((trained_run / "run.json").read_text())
    manifest["modules"]["Recipe.generator"] = "my_backbones"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(SodaError, match="GeneratorConfig of the module my_backbones"):
        train(shop_data, tmp_path, tiny_recipe)


def test_train_rejects_resuming_with_other_data(tiny_recipe, trained_run, tmp_path):
    dataclasses.replace(create_small_shop(), vectors=None).save(tmp_path)
    with pytest.raises(SodaError, match="other data"):
        train(tmp_path, trained_run, tiny_recipe)


def test_train_rejects_unrelated_output_directory(shop_data, tiny_recipe, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SodaError, match="not a run"):
        train(shop_data, tmp_path, tiny_recipe)


def test_train_uses_recipe_mesh_by_default(shop_data, tiny_recipe, tmp_path):
    with pytest.raises(SodaError, match=r"\{'data': 7\}.*does not fit"):
        train(shop_data, tmp_path, dataclasses.replace(tiny_recipe, mesh={"data": 7}))


def test_train_prefers_mesh_axes_to_recipe_mesh(shop_data, tiny_recipe, tmp_path):
    recipe = dataclasses.replace(tiny_recipe, mesh={"data": 1})
    with pytest.raises(SodaError, match=r"\{'fsdp': 7\}.*does not fit"):
        train(shop_data, tmp_path, recipe, mesh_axes={"fsdp": 7})


def test_train_saves_config_of_loaded_recipe(default_run):
    assert load_recipe(str(default_run / "config.gin")) == load_tiny_default()


def test_train_saves_config_of_replaced_recipe(shop_data, tiny_recipe, tmp_path):
    recipe = dataclasses.replace(
        tiny_recipe,
        generator=dataclasses.replace(tiny_recipe.generator, max_history=5),
        epochs=None,
        seed=3,
        mesh={"fsdp": 1},
    )
    with pytest.raises(KeyboardInterrupt):
        train(shop_data, tmp_path, recipe, metrics_callback=raise_interrupt)
    loaded = load_recipe(str(tmp_path / "config.gin"))
    assert (loaded, loaded.mesh) == (recipe, recipe.mesh)


@pytest.mark.parametrize(
    ("min_improvement", "scores", "best_index"),
    [(0.0, [0.1, 0.3, 0.2, 0.3], 1), (0.1, [0.1, 0.3, 0.32, 0.31], 2)],
)
def test_train_stops_early_and_restores_best_model(
    shop_data, tmp_path, monkeypatch, min_improvement, scores, best_index
):
    scores, embeddings = iter([*scores, 0.0, 0.0]), []

    def score_model(_, model, catalogue):
        embeddings.append(np.array(model.arrays[EMBEDDING_NAME]))
        return ValidationResult({"ndcg@10": next(scores), "recall@10": 0}, True)

    monkeypatch.setattr(Validator, "score_model", score_model)
    overrides = ["EPOCHS=50", "main/Stage.patience=2", "finetune/Stage.patience=2"]
    overrides += [f"main/Stage.min_improvement={min_improvement}"]
    train(shop_data, tmp_path, resolve_recipe([SODA_GIN, TINY_GIN], overrides))
    assert [line["stage"] for line in read_recommender_epochs(tmp_path)] == [1, 1, 1, 1, 2, 2]
    exported = load_arrays(tmp_path / "recommender.safetensors")
    np.testing.assert_array_equal(exported[EMBEDDING_NAME], embeddings[best_index])


def test_train_assigns_distinct_ids_to_duplicate_vectors(tiny_recipe, tmp_path):
    dataset = create_small_shop()
    dataset.vectors[:500] = 0
    ids = read_semantic_ids(train_on_dataset(dataset, tmp_path, tiny_recipe))
    assert len(np.unique(ids, axis=0)) == len(dataset.item_ids)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            [
                "pretrain/AdamW.learning_rate=0.3",
                "Pretraining.restart_every=0",
                "Reconstruction.commitment=1e3",
            ],
            "tokenizer collapsed",
        ),
        (["main/AdamW.learning_rate=1e30"], "recommender diverged"),
    ],
)
def test_train_reports_collapse_and_divergence(shop_data, tmp_path, overrides, expected):
    with pytest.raises(SodaError, match=expected):
        train(shop_data, tmp_path, resolve_recipe([SODA_GIN, TINY_GIN], overrides))
