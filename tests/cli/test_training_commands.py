"""Tests of `pipeline` and `train` with the T5X recipe."""

import contextlib
import io
import json
import shutil

import builders
import numpy as np
import pytest
from builders import TINY_GIN, get_exit_status

import soda_jax
from soda_jax.cli import training_commands
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.held_out import TooFewTargetsError
from soda_jax.io.arrays import load_arrays

GIN_FLAGS = (
    "--gin_file=tiger.gin",
    "--gin_file=t5x_recipe.gin",
    f"--gin_file={TINY_GIN}",
    "--gin_file=kmeans.gin",
    "--gin.EPOCHS=1",
)


@pytest.fixture(scope="module")
def pipeline_result(tmp_path_factory):
    """Run `pipeline` once, and return the run directory and the standard output."""
    directory, dataset = tmp_path_factory.mktemp("pipeline"), builders.create_small_shop()
    sequences = [[dataset.item_ids[index] for index in row] for row in dataset.log.to_lists()]
    interactions, run = directory / "interactions.json", directory / "run"
    interactions.write_text(json.dumps(dict(zip(dataset.user_ids, sequences, strict=True))))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = get_exit_status(
            "pipeline", "--interactions", interactions, "--out", run, *GIN_FLAGS
        )
    assert status == 0
    return run, output.getvalue()


def test_pipeline_trains_t5x_recipe(pipeline_result):
    _, output = pipeline_result
    for expected in ("Prepared 400 users", "Popularity", "Score"):
        assert expected in output


@pytest.fixture
def conflicting_inputs(shop_data, tmp_path):
    """Return a new log, and a run whose data directory and first alternative are in use."""
    for name in ("run-data", "run-2-data"):
        shutil.copytree(shop_data, tmp_path / name)
    interactions = tmp_path / "new.json"
    interactions.write_text(json.dumps({user: list("abcde") for user in "uvw"}))
    yield interactions, tmp_path / "run"
    assert Dataset.load(tmp_path / "run-data").fingerprint == Dataset.load(shop_data).fingerprint


def test_pipeline_advises_unused_out_for_new_data(run_failing_command, conflicting_inputs):
    interactions, run = conflicting_inputs
    message = run_failing_command("pipeline", "--interactions", interactions, "--out", run)
    assert f"keep it, and choose another --out, such as {run}-3." in message


def test_fit_advises_unused_out_for_new_data(conflicting_inputs):
    interactions, run = conflicting_inputs
    with pytest.raises(soda_jax.SodaError, match=r"keep it, .* such as .*run-3\.$"):
        soda_jax.fit(interactions, out=run)


def test_pipeline_prints_samples_despite_too_few_targets(
    shop_data, default_run, tmp_path, monkeypatch, capsys
):
    run, histories = shutil.copytree(default_run, tmp_path / "run"), []

    def reject_split(*_):
        raise TooFewTargetsError("The split has 1 target.")

    def record_histories(_, requests, *__, **___):
        histories.extend(requests)
        return [soda_jax.Recommendations(["P001"], [0.0])] * len(requests)

    monkeypatch.setattr(training_commands, "train", lambda *_, **__: None)
    monkeypatch.setattr(training_commands, "evaluate", reject_split)
    monkeypatch.setattr(soda_jax.Recommender, "recommend", record_histories)
    assert get_exit_status("pipeline", "--data", shop_data, "--out", run) == 0
    output = capsys.readouterr()
    assert "The split has 1 target." in output.err
    assert "P001" in output.out
    assert not (run / "test_metrics.json").exists()
    shop = builders.create_small_shop()
    assert list(map(shop.item_ids.index, histories[0].items)) in shop.log.to_lists()


def test_t5x_checkpoint_round_trip(run_command, pipeline_result, tmp_path):
    run, _ = pipeline_result
    checkpoint, weights_file = tmp_path / "checkpoint_0", tmp_path / "t5.safetensors"
    run_command("convert", "--source", run, "--out", checkpoint)
    run_command("convert", "--source", checkpoint, "--out", weights_file)
    frozen_flags = (
        f"--gin.Recipe.initial_weights={weights_file}",
        "--gin.Adafactor.learning_rate=0.0",
        "--gin.SEED=1",
    )
    warm_run = tmp_path / "warm"
    run_command("train", "--data", f"{run}-data", "--out", warm_run, *GIN_FLAGS, *frozen_flags)
    expected, actual = (load_arrays(path / "recommender.safetensors") for path in (run, warm_run))
    t5_names = [name for name in expected if name.startswith("backbone.t5.")]
    assert t5_names
    for name in t5_names:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)
