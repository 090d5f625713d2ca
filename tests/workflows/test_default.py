"""Tests of the default recipe: rescoring, refitting and automatic sizes."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from builders import (
    TINY_DEFAULT_GIN,
    TINY_GIN,
    assert_same_models,
    create_sequences,
    create_small_shop,
    get_exit_status,
    load_tiny_default,
    train_on_dataset,
)

from soda_jax import Recommender, SodaError, evaluate, load_recipe, train
from soda_jax.data.dataset import Dataset
from soda_jax.embeddings.cooccurrence import smooth_item_vectors
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import load_item_tables
from soda_jax.runs.metrics_log import read_best_validation, read_metrics
from soda_jax.training.metrics_writer import MetricsWriter
from soda_jax.workflows.refit import plan_fine_tuning


def read_mixers(run):
    return RunDirectory(run).read_manifest().mixers


@pytest.fixture(scope="module")
def refitted_run(shop_data, default_run, tmp_path_factory):
    run = shutil.copytree(default_run, tmp_path_factory.mktemp("refitted") / "run")
    flags = (f"--gin_file={run / 'config.gin'}",)
    assert get_exit_status("train", "--data", shop_data, "--out", run, *flags) == 0
    return run


@pytest.mark.parametrize(
    ("flag", "metric"), [("--rescore", "valid_ndcg@10"), ("--norescore", "valid_beam_ndcg@10")]
)
def test_evaluate_reproduces_validation_metric(run_command, default_run, flag, metric):
    output = run_command("evaluate", "--run", default_run, "--split=valid", "--json", flag)
    assert json.loads(output)["ndcg@10"] == pytest.approx(read_best_validation(default_run)[metric])


def test_rescoring_outperforms_beam_and_transitions(default_run):
    results = evaluate(Recommender(default_run), "valid")
    assert results["ndcg@10"] > read_best_validation(default_run)["valid_beam_ndcg@10"]
    assert results["ndcg@10"] > results["transitions"]["ndcg@10"]


def test_default_recipe_computes_no_soda_loss(default_run):
    assert "soda" not in read_best_validation(default_run)


@pytest.mark.slow
def test_sweep_of_default_recipe_trains_soda_loss(run_command, shop_data, tmp_path):
    flags = "--gin_file=default.gin", f"--gin_file={TINY_DEFAULT_GIN}", "--gin.EPOCHS=2"
    grid = "--grid=SODA_WEIGHT=0.01,0.1"
    run_command("sweep", f"--data={shop_data}", f"--out={tmp_path}", *flags, grid)
    runs = [path.parent for path in tmp_path.glob("runs/*/run.json")]
    weak, strong = sorted((read_metrics(run)[-1]["soda"] for run in runs), reverse=True)
    assert 0 < strong < weak


def test_recommend_ranks_all_unseen_items(default_run):
    (result,) = Recommender(default_run).recommend([["P001", "P002"]], 900, exclude_seen=True)
    assert len(set(result.items) - {"P001", "P002"}) == len(result.items) == 898
    assert result.scores == sorted(result.scores, reverse=True)


@pytest.mark.parametrize("changes_validation", [False, True])
def test_held_out_targets_affect_only_mixers(default_run, tmp_path, changes_validation):
    dataset = create_small_shop()
    test_indices = np.cumsum(dataset.lengths) - 1
    dataset.events[test_indices] = 0
    if changes_validation:
        dataset.events[test_indices - 1] = dataset.events[test_indices - 2]
    run = train_on_dataset(dataset, tmp_path, load_tiny_default())
    assert_same_models(run, default_run)  # Compares the scorers' tables too.
    assert {"scorers", "evidence"} <= {path.stem for path in run.glob("*.safetensors")}
    assert (read_mixers(run) != read_mixers(default_run)) == changes_validation


def test_default_recipe_learns_repeat_purchases(tmp_path):
    dataset, rng = create_small_shop(), np.random.default_rng(0)
    repeated_items = rng.integers(len(dataset.item_ids), size=(len(dataset.lengths), 2))
    event_users, _ = dataset.log.flatten_events()
    events = repeated_items[event_users, rng.integers(2, size=len(event_users))].astype(np.int32)
    dataset = dataclasses.replace(dataset, events=events)
    recommender = Recommender(train_on_dataset(dataset, tmp_path, load_tiny_default()))
    assert evaluate(recommender, baselines=False)["recall@5"] > 0.85
    (result,) = recommender.recommend([["P007", "P500", "P007"]], 2)
    assert set(result.items) == {"P007", "P500"}


def test_train_restores_best_scorer_weights_on_resume(
    shop_data, default_run, tmp_path, monkeypatch
):
    original_close = MetricsWriter.close

    def close_and_interrupt(writer):
        original_close(writer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsWriter, "close", close_and_interrupt)
        train(shop_data, tmp_path, load_tiny_default())
    train(shop_data, tmp_path, load_tiny_default(), refit=False)
    assert_same_models(tmp_path, default_run)
    assert read_mixers(tmp_path) == read_mixers(default_run)


def test_refit_preserves_validated_model(refitted_run, default_run):
    assert_same_models(refitted_run, default_run)


def test_default_refit_continues_for_a_fraction_of_the_examples(refitted_run):
    lines, (refit_line,) = read_metrics(refitted_run), read_metrics(refitted_run / "refit")
    lines = [line for line in lines if line["phase"] == "recommender"]
    assert refit_line["examples"] <= sum(line["examples"] for line in lines) / 4
    assert refit_line["loss"] < (lines[0]["loss"] + lines[-1]["loss"]) / 2


def test_refit_counts_all_events(refitted_run):
    dataset, counts = (
        create_small_shop(),
        load_item_tables(RunDirectory(refitted_run / "refit")).counts,
    )
    np.testing.assert_array_equal(counts, np.bincount(dataset.events, minlength=len(counts)))


def test_refit_reuses_mixers(refitted_run, default_run):
    assert read_mixers(refitted_run / "refit") == read_mixers(default_run) != []


@pytest.mark.parametrize("epochs", [1, 5, 20])
def test_plan_fine_tuning_keeps_every_held_out_example(epochs):
    dataset = create_small_shop()
    recipe, examples = plan_fine_tuning(load_tiny_default(EPOCHS=epochs), dataset)
    held_out = {(user, length - k) for user, length in enumerate(dataset.lengths) for k in (1, 2)}
    assert held_out <= set(zip(examples.users, examples.positions, strict=True))
    budget = max(0.2 * epochs * np.sum(dataset.lengths - 3), len(held_out))
    assert budget / 2 < recipe.epochs * len(examples.users) <= budget


def test_plan_fine_tuning_spends_a_short_budget_on_the_held_out_examples():
    dataset = create_small_shop()
    _, examples = plan_fine_tuning(load_tiny_default(**{"Recipe.most_steps": 2}), dataset)
    assert len(examples.users) == 2 * len(dataset.lengths)


def test_refit_without_share_retrains_for_best_epoch_count(
    shop_data, trained_run, tiny_recipe, tmp_path
):
    run = shutil.copytree(trained_run, tmp_path / "run")
    train(shop_data, run, tiny_recipe)
    assert not (run / "refit").exists()
    train(shop_data, run, tiny_recipe, refit=True)
    last_line = read_metrics(run / "refit")[-1]
    assert last_line["epoch"] == read_best_validation(run)["epoch"]
    assert last_line["examples"] == np.sum(create_small_shop().lengths - 1)


def test_recommender_prefers_refit(refitted_run, default_run):
    original, actual, expected = (
        Recommender(run).recommend([["P001"]])
        for run in (default_run, refitted_run, refitted_run / "refit")
    )
    assert original != actual == expected


def test_evaluate_ignores_refit(refitted_run, default_run):
    assert evaluate(Recommender(refitted_run), baselines=False) == evaluate(
        Recommender(default_run), baselines=False
    )


def test_evaluate_rejects_refit_directory(run_failing_command, refitted_run):
    assert "cannot be scored" in run_failing_command("evaluate", "--run", refitted_run / "refit")


def test_compare_rejects_refit_directory(run_failing_command, refitted_run, default_run):
    runs = f"{default_run},{refitted_run / 'refit'}"
    assert "cannot be scored" in run_failing_command("compare", "--runs", runs)


@pytest.mark.parametrize(
    "flags",
    [
        (
            "--gin_file=tiger.gin",
            f"--gin_file={TINY_GIN}",
            "--gin.RECOMMENDER_LOSSES=(@NextItem(), @ItemSoftmax())",
            "--gin.Recipe.scorers=(@ItemHead(), @Decoder(), @Successors(), @Similarity())",
        ),
        (
            "--gin_file=sasrec.gin",
            "--gin.Recipe.scorers=(@Decoder(), @Successors(), @Similarity())",
        ),
    ],
    ids=["tiger", "sasrec"],
)
@pytest.mark.slow
def test_rescoring_improves_other_backbones(run_command, shop_data, tmp_path, flags):
    run_command("train", "--data", shop_data, "--out", tmp_path, *flags, "--gin.EPOCHS=1")
    results = evaluate(Recommender(tmp_path), "valid", baselines=False)
    assert results["ndcg@10"] > 2 * read_best_validation(tmp_path)["valid_beam_ndcg@10"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"EPOCHS": 0}, "Recipe.epochs is 0"),
        ({"BATCH_SIZE": "big"}, "Recipe.batch_size is 'big'"),
        ({"ContentDecoderConfig.item_dropout": 1}, "below 1"),
        ({"Recipe.scorers": (1,)}, "each scorer once"),
        ({"Successors.kept": 0}, "Successors.kept is 0"),
        ({"ItemSoftmax.negatives": 0}, "above 0"),
        ({"SODA_TAU": 0.1}, "SODA_TAU has no effect"),
    ],
)
def test_load_recipe_rejects_invalid_settings(settings, expected):
    with pytest.raises(SodaError, match=expected):
        load_tiny_default(**settings)


def test_smooth_item_vectors_averages_cooccurring_items():
    actual = smooth_item_vectors(np.eye(3, dtype=np.float32), create_sequences([[0, 1], [2]]))
    expected = [[0.5**0.5, 0.5**0.5, 0], [0.5**0.5, 0.5**0.5, 0], [0, 0, 1]]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("vectors", [np.eye(2, dtype=np.float32), None])
@pytest.mark.slow
def test_train_supports_two_items_and_one_user(tmp_path, vectors):
    item_ids, events = ["a", "b"], np.array([0, 1] * 4, np.int32)
    dataset = Dataset(item_ids, item_ids, ["", ""], ["u"], np.array([8]), events, vectors)
    # The single validation target is a hit from the start, and would select an untrained model.
    run = train_on_dataset(dataset, tmp_path, load_recipe(**{"Recipe.validate_every": 60}))
    assert Recommender(run).recommend([["a"]])[0].items == ["b", "a"]
