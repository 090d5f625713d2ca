"""Tests of `sweep`: grids, Optuna searches and the reuse of runs."""

import contextlib
import dataclasses
import io
import json
import shutil
import sys
import types
from unittest import mock

import jax
import pytest
from builders import SODA_GIN, TINY_GIN, assert_same_models, get_exit_status
from processes import start_process, wait_for_exit

from soda_jax.cli.grids import read_search_space
from soda_jax.config.schedule import Phase, Stage
from soda_jax.data.synthetic import generate_synthetic_dataset
from soda_jax.objectives.soda import Soda
from soda_jax.optimizers.adamw import AdamW
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.metrics_log import read_best_validation, read_validations
from soda_jax.training import trials
from soda_jax.training.metrics_writer import MetricsWriter
from soda_jax.workflows import optuna_search, run_store
from soda_jax.workflows.sweep import RecipeFactory, expand_grid

LEARNING_RATE = "main/AdamW.learning_rate"
GIN_FLAGS = f"--gin_file={SODA_GIN}", f"--gin_file={TINY_GIN}"
SEARCH_FLAGS = f"--grid={LEARNING_RATE}=1e-7..1e-2", "--grid=SODA_BETA=1,10"
CUSTOM_LOSS_SOURCE = """
from soda_jax.objectives.forward import Loss

def penalize_logits(logits):
    return (logits**2).mean()

class LogitPenalty(Loss):
    def __call__(self, forward):
        return 0.5 * penalize_logits(forward.logits)
"""


@contextlib.contextmanager
def record_epoch_stages():
    """Yield a list that receives the stage index of every epoch that is trained."""
    stages, write_epoch = [], MetricsWriter.write_epoch

    def record_and_write(writer, phase, stage, metrics):
        stages.append(stage)
        write_epoch(writer, phase, stage, metrics)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricsWriter, "write_epoch", record_and_write)
        yield stages


def run_sweep(data, out, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as output, record_epoch_stages() as stages:
        assert get_exit_status("sweep", f"--data={data}", f"--out={out}", "--json", *flags) == 0
    results = json.loads(output.getvalue())
    return types.SimpleNamespace(directory=out, results=results, epoch_stages=stages)


@pytest.fixture
def sweep_arguments(shop_data, tmp_path):
    return "sweep", f"--data={shop_data}", f"--out={tmp_path}", *GIN_FLAGS, "--json"


@pytest.fixture(scope="module")
def grid_sweep(shop_data, tmp_path_factory):
    """Sweep a learning rate that is too low, one that diverges and a good one, with two seeds."""
    flags, traces = (*GIN_FLAGS, f"--grid={LEARNING_RATE}=1e-6,1e30,1e-2", "--seeds=2"), []
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Soda, "compute_diagnostics", lambda *_: traces.append(1) or {})
        patch.setattr(trials, "run_stack", run_stack := mock.Mock(wraps=trials.run_stack))
        sweep = run_sweep(shop_data, tmp_path_factory.mktemp("grid"), *flags)
    sweep.trace_count = len(traces)
    sweep.stack_counts = [len(call.args[0]) for call in run_stack.call_args_list]
    return sweep


@pytest.fixture(scope="module")
def optuna_sweep(shop_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("optuna")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optuna_search, "_UNPRUNED_TRIAL_COUNT", 1)
        return run_sweep(shop_data, directory, *GIN_FLAGS, *SEARCH_FLAGS, "--trials=6")


@pytest.fixture
def trained_recipes(trained_run, monkeypatch):
    """Replace training by a copy of `trained_run`, and return the list of requested recipes."""
    recipes = []

    def copy_run(data, out, recipe, refit, **_):
        assert refit is False
        recipes.append(recipe)
        shutil.copytree(trained_run, out)

    monkeypatch.setattr(run_store, "train", copy_run)
    return recipes


def test_grid_traces_step_for_sizing_and_for_stack_only(grid_sweep):
    assert grid_sweep.trace_count <= 2


def test_grid_stacks_recommenders_and_shares_tokenizer_epochs(grid_sweep):
    # Six trials, of which two diverge in the first epoch, have two distinct tokenizers.
    assert grid_sweep.stack_counts[:4] == [2, 6, 2, 4]


def test_grid_pretrains_tokenizer_once_per_seed(grid_sweep):
    assert grid_sweep.epoch_stages.count(0) == 2 * 10


def test_grid_continues_after_failed_trial(grid_sweep):
    results = grid_sweep.results["trials"]
    assert [trial["status"] for trial in results] == ["finished", "failed", "finished"]
    assert "diverged" in results[1]["error"]


def test_grid_selects_best_validation_score(grid_sweep):
    worse_trial, _, better_trial = grid_sweep.results["trials"]
    assert grid_sweep.results["best"] == better_trial
    assert better_trial["valid_ndcg@10"] > worse_trial["valid_ndcg@10"]


def test_grid_run_equals_standalone_run(grid_sweep, trained_run):
    run = grid_sweep.directory / grid_sweep.results["best"]["runs"][0]
    for line, expected in zip(read_validations(run), read_validations(trained_run), strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], rel=1e-4)
        assert line["valid_ndcg@10"] == pytest.approx(expected["valid_ndcg@10"], abs=0.003)


def test_grid_averages_scores_over_seeds(grid_sweep):
    best = grid_sweep.results["best"]
    first_score, second_score = (
        read_best_validation(grid_sweep.directory / run)["valid_ndcg@10"] for run in best["runs"]
    )
    assert first_score != second_score
    assert best["valid_ndcg@10"] == pytest.approx((first_score + second_score) / 2)


def test_grid_reuses_finished_runs(run_command, grid_sweep, shop_data):
    flags = f"--data={shop_data}", f"--out={grid_sweep.directory}", *GIN_FLAGS, "--seeds=2"
    with record_epoch_stages() as stages:
        output = run_command("sweep", *flags, f"--grid={LEARNING_RATE}=1e-2,1e-6")
    assert not stages
    assert f"Best: --gin.{LEARNING_RATE}=0.01" in output
    assert "Valid split by last_item, 400 targets of 400 users" in output


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_run_count"),
    [
        ("", "", 1),
        ("class ", "# A comment.\nclass ", 1),
        ("0.5 *", "0.25 *", 2),
        ("logits**2", "abs(logits)", 2),
    ],
    ids=["unchanged", "comment", "method", "helper"],
)
def test_run_store_retrains_only_if_loss_code_changes(
    shop_data,
    tiny_recipe,
    trained_recipes,
    tmp_path,
    monkeypatch,
    old_text,
    new_text,
    expected_run_count,
):
    for source in (CUSTOM_LOSS_SOURCE, CUSTOM_LOSS_SOURCE.replace(old_text, new_text)):
        module = types.ModuleType("custom_loss")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        stage = Stage(Phase((module.LogitPenalty(),), AdamW()))
        recipe = dataclasses.replace(tiny_recipe, stages=(stage,))
        outcome = run_store.RunStore(tmp_path, shop_data).train_recipes([recipe], blocking=True)
        assert outcome.status == "finished"
    assert len(trained_recipes) == expected_run_count


def test_sweep_resumes_after_interrupt(
    run_command, sweep_arguments, trained_run, tmp_path, monkeypatch
):
    write_epoch = MetricsWriter.write_epoch

    def interrupt_last_stage(writer, phase, stage, metrics):
        if stage == 2:
            raise KeyboardInterrupt
        write_epoch(writer, phase, stage, metrics)

    with monkeypatch.context() as patch:
        patch.setattr(MetricsWriter, "write_epoch", interrupt_last_stage)
        assert get_exit_status(*sweep_arguments) == 130
    (run,) = json.loads(run_command(*sweep_arguments))["best"]["runs"]
    assert_same_models(tmp_path / run, trained_run)


@pytest.mark.slow
def test_concurrent_workers_train_trials_once(sweep_arguments):
    arguments = *sweep_arguments, "--grid=SODA_TAU=0.03,0.3,3"
    with start_process(*arguments) as worker, start_process(*arguments) as other_worker:
        (stdout, stderr), (other_stdout, other_stderr) = map(wait_for_exit, (worker, other_worker))
    assert stdout == other_stdout
    assert [trial["status"] for trial in json.loads(stdout)["trials"]] == ["finished"] * 3
    assert (stderr + other_stderr).count(" parameters on ") == 3


def test_optuna_search_prunes_low_learning_rates(optuna_sweep):
    results, learning_rates = optuna_sweep.results, {"finished": [], "pruned": []}
    for trial in results["trials"]:
        learning_rates[trial["status"]].append(float(trial["settings"][LEARNING_RATE]))
    assert learning_rates["pruned"]
    assert float(results["best"]["settings"][LEARNING_RATE]) > max(learning_rates["pruned"])
    assert optuna_sweep.epoch_stages.count(2) == len(learning_rates["finished"])


def test_optuna_search_reuses_completed_trials(optuna_sweep, shop_data):
    sweep = run_sweep(shop_data, optuna_sweep.directory, *GIN_FLAGS, *SEARCH_FLAGS, "--trials=6")
    assert sweep.results == optuna_sweep.results
    assert not sweep.epoch_stages


def test_optuna_search_appends_trials(optuna_sweep, shop_data):
    sweep = run_sweep(shop_data, optuna_sweep.directory, *GIN_FLAGS, *SEARCH_FLAGS, "--trials=7")
    assert sweep.results["trials"][:-1] == optuna_sweep.results["trials"]


@pytest.mark.slow
def test_optuna_search_supports_automatic_epochs(shop_data, tmp_path):
    gin_flags = "--gin_file=rescored_t5.gin", f"--gin_file={TINY_GIN}", "--gin.EPOCHS=None"
    overrides = "--gin.Recipe.most_steps=1", "--gin.Recipe.validate_every=10"
    search_flags = "--grid=Recipe.dropout=0.1..0.2", "--trials=1"
    sweep = run_sweep(shop_data, tmp_path, *gin_flags, *overrides, *search_flags)
    (run,) = sweep.results["best"]["runs"]
    assert RunDirectory(tmp_path / run).read_manifest().settings["Recipe.epochs"] == "20"
    assert sweep.epoch_stages.count(1) == 20


def test_optuna_search_records_invalid_proposal_as_failed(shop_data, tmp_path):
    factory = RecipeFactory(["sasrec.gin"], ["SasRecConfig.heads=1000"])
    space = {"SasRecConfig.width": optuna_search.Range(1000, 2000)}
    search = optuna_search.OptunaSearch(run_store.RunStore(tmp_path, shop_data), space, factory)
    assert ["multiple of" in trial.outcome.error for trial in search.run_trials(2)] == [True] * 2


def test_recipe_factory_increments_configured_seed():
    recipes = RecipeFactory(["tiger.gin"], ["SEED=5"], seed_count=3).create_recipes({})
    assert [recipe.seed for recipe in recipes] == [5, 6, 7]


def test_read_search_space_loads_shipped_grid():
    grid = expand_grid(read_search_space(["soda_paper"]))
    assert len(grid) == 5 * 6 * 4
    assert grid[0] == {"SODA_WEIGHT": "1e-06", "SODA_TAU": "1e-05", "SODA_BETA": "1"}


def test_sweep_rejects_grid_over_inactive_setting(
    run_failing_command, shop_data, tmp_path, trained_recipes
):
    flags = f"--data={shop_data}", f"--out={tmp_path}", "--grid=SODA_TAU=0.1,1"
    assert "SODA_TAU has no effect" in run_failing_command("sweep", *flags)
    assert not trained_recipes


def test_sweep_accepts_setting_that_another_grid_activates(shop_data, tmp_path, trained_recipes):
    sweep = run_sweep(shop_data, tmp_path, "--grid=SODA_TAU=0.1,1", "--grid=SODA_WEIGHT=0,0.01")
    assert [trial["status"] for trial in sweep.results["trials"]] == ["finished"] * 4
    assert sum("soft_assignments" in recipe.needs for recipe in trained_recipes) == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--grid=SODA_TUA=1,2"], "Did you mean SODA_TAU?"),
        (["--grid=SODA_TAU=1,0"], "above 0"),
        (["--grid=SODA_TAU="], "lacks a value"),
        (["--grid=SODA_TAU=1", "--grid=SODA_TAU=2"], "twice"),
        (["--grid=SODA_TAU=0.1..1"], "--trials"),
        (["--grid=SODA_TAU=1..0.1", "--trials=2"], "empty"),
        (["--grid=soda_papers"], "Did you mean soda_paper?"),
        (["--grid=SEED=0,1"], "--seeds"),
        (["--seeds=0"], "1 or more"),
        (["--trials=3"], "--grid"),
    ],
)
def test_sweep_rejects_invalid_flags_before_training(
    run_failing_command, sweep_arguments, trained_recipes, flags, expected
):
    assert expected in run_failing_command(*sweep_arguments, *flags)
    assert not trained_recipes


def test_sweep_rejects_too_few_validation_targets(run_failing_command, tmp_path, trained_recipes):
    generate_synthetic_dataset(20).save(tmp_path / "data")
    flags = f"--data={tmp_path / 'data'}", f"--out={tmp_path / 'out'}", *GIN_FLAGS
    assert "has 20 target(s)" in run_failing_command("sweep", *flags)
    assert not trained_recipes and not (tmp_path / "out").exists()


def test_sweep_rejects_unrelated_output_directory(run_failing_command, sweep_arguments, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "not a sweep" in run_failing_command(*sweep_arguments)
