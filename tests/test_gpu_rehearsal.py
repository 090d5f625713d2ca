"""Rehearses `python -m gpu` on a CPU. Stub workers test its timeouts and failures."""

import importlib.util
import sys
import time
from functools import partial

import pytest
from builders import TINY_GIN
from gpu import runner
from gpu.__main__ import main
from gpu.plan import TASKS, Part
from gpu.tables import format_tables
from gpu.task import Context, Task, read_attempts, read_result, run_task, write_json
from gpu.trainings import summarize_epochs

import soda_jax
from soda_jax.cli.grids import read_search_space
from soda_jax.workflows.sweep import expand_grid

# These give every recipe the shapes and losses of the `trained_run` fixture.
ADD_ONS = "parts/soda.gin", "one_pass.gin", TINY_GIN
STUB_WORKER = """
import json, pathlib, signal, sys, time
directory = pathlib.Path(sys.argv[2])
checkpoint = directory / "checkpoint"
if directory.name == "failing":
    sys.exit("diverged")
if directory.name.startswith("slow") and not checkpoint.exists():
    signal.signal(signal.SIGTERM, lambda *_: (checkpoint.touch(), sys.exit(143)))
    time.sleep(200)
if directory.name == "unresponsive":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(200)
(directory / "result.json").write_text(json.dumps({"seconds": time.time() - float(sys.argv[3])}))
"""


def parse_rows(tables):
    """Return the other cells of every table row, by its first cell."""
    rows = [line[2:-2].split(" | ") for line in tables.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in rows}


def test_rehearsal_measures_every_kind_of_task(shop_data, tmp_path, capsys):
    """One task has a worker process. The others share this process's traced functions."""
    arguments = [str(shop_data), str(tmp_path), "speed", *(f"--gin_file={x}" for x in ADD_ONS)]
    assert main([*arguments, "--timeout_seconds=0"]) == 3
    for name, options in {
        "soda_tiger": {},
        "epochs_soda_tiger": {},
        "trials_one_pass_1": {"epoch_count": 2},
        "training_rates": {},
    }.items():
        task = TASKS[name]._replace(measure=partial(TASKS[name].measure, **options))
        run_task(task, Context(shop_data, tmp_path / name, ADD_ONS, time.time()))
    capsys.readouterr()
    assert main(arguments) == 0

    rows = parse_rows(capsys.readouterr().out)
    assert rows["SODA-T"][0] == "0.0698"
    assert 0.1 < float(rows["SODA-T"][1]) <= 1
    assert rows["LETTER"][:2] == ["0.0670", "not measured"]
    assert float(rows["trials_one_pass_1: 1 of 1 finished"][0]) > 0
    assert len(read_result(tmp_path / "epochs_soda_tiger")["end_times"]) == 8
    for name in ("training_rates", "search_rates"):
        assert read_result(tmp_path / name)["rates"]["tiger.gin"] > 0
    has_peer = importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")
    assert (rows["Beam 30 / eager peer"][-1] == "not measured") == (not has_peer)
    assert rows["Compiled peer, CUDA graph"][0].startswith("not measured: ")


@pytest.mark.parametrize(
    ("name", "trial_count"), [("trials_published_1", 1), ("trials_published_16", 16), ("grid", 120)]
)
def test_sweep_task_has_stated_trial_count(name, trial_count):
    grid = read_search_space(TASKS[name].measure.keywords["grid"])
    assert len(expand_grid(grid)) == trial_count


def test_run_part_isolates_failures_and_resumes_after_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "WORKER_COMMAND", (sys.executable, "-ISc", STUB_WORKER))
    monkeypatch.setattr(runner, "CHECKPOINT_TIMEOUT_SECONDS", 0.5)
    failing, fast, slow, unresponsive = (
        Task(name, pytest.fail, is_resumable=True)
        for name in ("failing", "fast", "slow", "unresponsive")
    )
    restarting = Task("slow_restarting", pytest.fail)
    run_part = runner.Runner(tmp_path, tmp_path).run_part

    run_part(Part((failing, slow, unresponsive, restarting), is_concurrent=True), 1.5)
    assert read_attempts(tmp_path / "failing").error == "status 1: diverged"
    assert read_attempts(tmp_path / "unresponsive").error is None
    assert not list(tmp_path.glob("*/result.json"))

    run_part(Part((failing, slow, restarting, fast)), 1.5)
    assert read_result(tmp_path / "slow")["seconds"] > 1
    assert [path.parent.name for path in tmp_path.glob("*/result.json")] == ["slow"]
    assert not (tmp_path / "fast").exists()


def test_main_rejects_results_for_other_gin_files(shop_data, tmp_path):
    arguments = [str(shop_data), str(tmp_path), "--timeout_seconds=0"]
    main([*arguments, f"--gin_file={TINY_GIN}"])
    with pytest.raises(soda_jax.SodaError, match="choose another output directory"):
        main(arguments)


def test_summarize_epochs_omits_compilation_and_outliers():
    summary = summarize_epochs([40, 49, 52, 55, 70], second_epoch_seconds=2)
    assert (summary["first_step_seconds"], summary["epoch_seconds"]) == (38, 3)


def test_format_tables_compares_metrics_with_targets(tmp_path):
    rates = {"tiger.gin": 600, "Eager peer, a": 50, "Eager peer, b": 100, "Compiled peer, c": 400}
    for name, result in {
        "training_rates": {"rates": rates},
        "epochs_tiger": {"epoch_seconds": 2, "first_step_seconds": 29},
        "epochs_soda_tiger": {"epoch_seconds": 3},
        "trials_published_1": {"trial_count": 1, "finished_count": 1, "sweep_seconds": 10},
        "trials_published_16": {"trial_count": 16, "finished_count": 16, "sweep_seconds": 35},
        "grid": {"trial_count": 120, "finished_count": 119},
    }.items():
        common_fields = {"seconds": 60, "is_resumed": False, "machine": "H200"}
        write_json(tmp_path / name / "result.json", result | common_fields)
    expected_rows = {
        "Training tiger.gin / eager peer": ["6.00x", "≥ 5x", "met"],
        "Training tiger.gin / compiled peer": ["1.50x", "≥ 2x", "missed"],
        "16 trials / 1 trial, published layout": ["3.50x", "≤ 4x", "met"],
        "SODA-T's epoch with alternation / TIGER's": ["1.50x", "≤ 1.15x", "missed"],
        "Cold start to the first recommender step, TIGER": ["29.00 s", "≤ 30 s", "met"],
        "The soda_paper grid, one-pass layout": ["", "≤ 9 min", "not measured"],
    }
    rows = parse_rows(format_tables(tmp_path))
    assert {title: rows[title] for title in expected_rows} == expected_rows
