"""The examples, through the command line, as a researcher runs them."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from builders import assert_same_models, create_small_shop, get_exit_status
from fastapi.testclient import TestClient

import soda_jax
from soda_jax.runs.metrics_log import read_best_validation
from soda_jax.serving.reloader import ModelReloader
from soda_jax.serving.routes import create_app
from soda_jax.training.checkpoint_policy import CheckpointPolicy

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_SETTINGS = {
    "custom_tokenizer": (
        *("TOKENIZER_EPOCHS=20", "FsqConfig.levels=2", "FsqConfig.scalars_per_code=2"),
        *("T5Config.width=32", "T5Config.mlp_dim=32", "GeneratorConfig.max_history=6"),
    ),
    "custom_backbone": (
        *("RqVaeConfig.levels=2", "RqVaeConfig.codebook_size=16", "main/AdamW.learning_rate=0.01"),
        *("DecoderOnlyConfig.width=32", "DecoderOnlyConfig.max_history=6"),
    ),
}


def get_import_flag(example):
    return f"--import={EXAMPLES / example}.py"


def get_train_arguments(example, data, run):
    settings = "EPOCHS=6", "BATCH_SIZE=64", "Recipe.beam=20", *SMALL_SETTINGS[example]
    flags = get_import_flag(example), f"--gin_file={EXAMPLES / example}.gin"
    return "train", "--data", data, "--out", run, *flags, *(f"--gin.{text}" for text in settings)


@pytest.fixture(scope="module")
def example_runs(shop_data, tmp_path_factory):
    runs = {example: tmp_path_factory.mktemp(example) / "run" for example in SMALL_SETTINGS}
    for example, run in runs.items():
        assert get_exit_status(*get_train_arguments(example, shop_data, run)) == 0
    return runs


@pytest.mark.parametrize("example", SMALL_SETTINGS)
def test_example_is_short_and_uses_only_the_public_api(example):
    source = (EXAMPLES / f"{example}.py").read_text()
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    (library_import,) = (node for node in imports if node.module.startswith("soda_jax"))
    assert library_import.module == "soda_jax"
    assert {alias.name for alias in library_import.names} <= set(soda_jax.__all__)
    assert len(source.splitlines()) < 150


@pytest.mark.parametrize("example", SMALL_SETTINGS)
def test_evaluate_repeats_the_validation_score_of_training(example, example_runs, run_command):
    run = example_runs[example]
    flags = get_import_flag(example), "--split=valid", "--json"
    results = json.loads(run_command("evaluate", "--run", run, *flags))
    validation = read_best_validation(run)
    for metric in ("recall@10", "ndcg@10"):
        assert results[metric] == validation[f"valid_{metric}"]
    assert results["recall@10"] > 2 * results["popularity"]["recall@10"]


@pytest.mark.parametrize("example", SMALL_SETTINGS)
def test_train_resumes_example_to_the_same_weights(
    example, example_runs, shop_data, tmp_path, monkeypatch, run_command
):
    arguments, calls = get_train_arguments(example, shop_data, tmp_path / "run"), iter(range(150))

    def request_mid_epoch_stop(policy, force=False):
        policy.should_stop = next(calls, None) is None
        return policy.should_stop

    with monkeypatch.context() as patch:
        patch.setenv("SODA_JAX_CHECKPOINT_SECONDS", "0")  # One step in each call.
        patch.setattr(CheckpointPolicy, "should_save", request_mid_epoch_stop)
        assert get_exit_status(*arguments) == 143
    lines = (tmp_path / "run/metrics.jsonl").read_text()
    assert '"recommender"' in lines
    run_command(*arguments)
    assert (tmp_path / "run/metrics.jsonl").read_text().startswith(lines)
    assert_same_models(tmp_path / "run", example_runs[example])


@pytest.mark.parametrize("example", SMALL_SETTINGS)
def test_serve_returns_the_recommendations_of_example(
    example, example_runs, run_command, monkeypatch
):
    run, responses = example_runs[example], []

    def post_request(run, *_):
        with TestClient(create_app(ModelReloader(run))) as client:
            responses.append(client.post("/recommend", json={"history": ["P001", "P016"]}).json())

    monkeypatch.setattr("soda_jax.cli.serve_commands.serve", post_request)
    monkeypatch.setattr("soda_jax.Recommender.warm_up", lambda _: None)
    run_command("serve", "--run", run, get_import_flag(example))
    flags = get_import_flag(example), "--history=P001,P016", "--json"
    expected = json.loads(run_command("recommend", "--run", run, *flags))
    assert len(expected["items"]) == 10
    assert [response["items"] for response in responses] == [expected["items"]]


def test_custom_tokenizer_encodes_new_items(example_runs, tmp_path, run_command):
    run, shop = (
        shutil.copytree(example_runs["custom_tokenizer"], tmp_path / "run"),
        create_small_shop(),
    )
    originals, flag = [3, 400, 850], get_import_flag("custom_tokenizer")
    (tmp_path / "new.csv").write_text("id\na\nb\nc\n")
    np.save(tmp_path / "new.npy", shop.vectors[originals])
    sources = "--items", tmp_path / "new.csv", "--vectors", tmp_path / "new.npy"
    run_command("add-items", "--run", run, *sources, flag)
    run_command("tokenize", "--run", run, "--out", tmp_path / "ids.parquet", flag)

    ids = np.array(pq.read_table(tmp_path / "ids.parquet")["semantic_id"].to_pylist())
    assert len(np.unique(ids, axis=0)) == len(shop.item_ids) + 3
    assert len(np.unique(ids[originals, 0])) > 1
    np.testing.assert_array_equal(ids[-3:, 0], ids[originals, 0])


def test_evaluate_names_the_module_that_was_not_imported(example_runs):
    command = "evaluate", "--run", example_runs["custom_backbone"]
    result = subprocess.run(
        [sys.executable, "-m", "soda_jax", *command], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "--import custom_backbone" in result.stderr


@pytest.mark.slow
def test_examples_support_the_soda_loss_together(shop_data, tmp_path, run_command):
    (tmp_path / "both.gin").write_text(f"""
include '{EXAMPLES}/custom_backbone.gin'
include 'parts/alternation.gin'
include 'parts/soda.gin'
Recipe.tokenizer = @FsqConfig()
Recipe.validation_users = 0
FsqConfig.scalars_per_code = 2
DecoderOnlyConfig.layers = 1
DecoderOnlyConfig.width = 16
EPOCHS = 1
""")
    flags = *map(get_import_flag, SMALL_SETTINGS), "--gin_file", tmp_path / "both.gin"
    run_command("train", "--data", shop_data, "--out", tmp_path / "run", *flags)
    tokenizer, recommender = map(
        json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    )
    assert "changed_ids" in tokenizer
    assert recommender["soda"] > 0
