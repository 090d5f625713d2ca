"""Untimed checks of the benchmark harness, and that the scripts match the library."""

import ast
import dataclasses
import importlib
import os
import re
from pathlib import Path

import numpy as np
import pytest
from builders import create_small_shop
from harness import tasks
from harness.data import LogSize, require_leave_one_out, write_generated_files
from harness.markdown import format_table, replace_blocks
from harness.models import sample_training_examples
from harness.scoring import score_baselines
from harness.subprocesses import call_in_subprocess, run_command
from harness.timing import time_interleaved
from records.plan import COMPARISONS, RECIPES
from study.effects import estimate_effects
from study.plan import METHODS
from study.runs import create_method_recipes

import soda_jax
from soda_jax.io.locks import acquire_lock

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
MODULES = sorted(
    ".".join(path.relative_to(BENCHMARKS).with_suffix("").parts)
    for path in BENCHMARKS.rglob("*.py")
    if path.name != "__init__.py"
)
PEER_PACKAGES = {"cornac", "sentence_transformers", "torch", "transformers"}
PAGE = "Before\n<!-- begin a -->\nold\n<!-- end a -->\nBetween\n<!-- begin b --><!-- end b -->\n"


@pytest.fixture(scope="module")
def dated_dataset():
    """Only a user's first 2 events are training events, and only 10 users have a test target."""
    shop = create_small_shop()
    test_offsets = np.where(np.arange(len(shop.lengths)) < 10, 3, shop.lengths)
    offsets = np.column_stack([np.full_like(test_offsets, 2), test_offsets])
    return dataclasses.replace(shop, split_offsets=offsets)


@pytest.fixture
def page(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    return tmp_path / "page.md"


@pytest.mark.parametrize("module_name", MODULES)
def test_module_imports_resolve(module_name):
    module = importlib.import_module(module_name)
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] not in PEER_PACKAGES:
            for alias in node.names:
                getattr(module, alias.asname or alias.name)  # Resolves a lazy import.


def test_plans_have_valid_settings():
    for gin_files, settings in RECIPES.values():
        assert len(tasks.create_recipes(gin_files, settings, 1)) == 1
    for name, method in METHODS.items():
        assert len(create_method_recipes(name, method.base_settings, 1)) == 1


def test_create_recipes_rejects_inactive_setting():
    with pytest.raises(soda_jax.SodaError, match="SODA_TAU"):
        tasks.create_recipes(["soda_tiger.gin", "ablations/no_loss.gin"], {"SODA_TAU": "1.0"}, 1)


def test_time_interleaved_reverses_order_and_omits_warm_up():
    calls = []
    seconds = time_interleaved({"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, 2)
    assert "".join(calls) == "abbaab"
    assert {name: len(durations) for name, durations in seconds.items()} == {"a": 2, "b": 2}


def test_call_in_subprocess_returns_result_of_another_process():
    assert call_in_subprocess(os.getppid) == os.getpid()


def test_run_command_raises_with_standard_error(tmp_path):
    with pytest.raises(RuntimeError, match=r"status [12]: .*no-such-command"):
        run_command(tmp_path, "no-such-command")


def test_write_generated_files_has_requested_size(tmp_path):
    dataset = soda_jax.prepare(*write_generated_files(LogSize(20, 80, 150), tmp_path, 4))
    assert dataset.counts == {"users": 20, "items": 80, "interactions": 150}
    assert dataset.vectors.shape == (80, 4)


def test_sample_training_examples_follows_split_by_date(dated_dataset):
    histories, targets = sample_training_examples(dated_dataset, 20, 10_000)
    examples = [[*history, int(targets[row])] for row, history in enumerate(histories.to_lists())]
    assert sorted(examples) == sorted(events[:2] for events in dated_dataset.log.to_lists())


def test_score_baselines_follows_split_by_date(dated_dataset):
    assert score_baselines(dated_dataset)["Transitions"]["unseen_recall"].shape == (10,)


def test_require_leave_one_out_rejects_split_by_date(dated_dataset):
    with pytest.raises(soda_jax.SodaError, match="split by first_event"):
        require_leave_one_out(dated_dataset)


def test_run_tasks_retries_blocked_task_after_later_one():
    completed = []

    def run_dependent_task():
        if not completed:
            raise tasks.TaskBlocked
        completed.append("dependent")

    tasks.run_tasks([run_dependent_task, lambda: completed.append("independent")])
    assert completed == ["independent", "dependent"]


def test_load_or_compute_reuses_stored_result(tmp_path):
    assert tasks.load_or_compute(tmp_path / "result.json", lambda: np.arange(2)) == [0, 1]
    assert tasks.load_or_compute(tmp_path / "result.json", pytest.fail) == [0, 1]


def test_load_or_compute_raises_while_another_worker_computes(tmp_path):
    with acquire_lock(tmp_path / "result.lock"), pytest.raises(tasks.TaskBlocked):
        tasks.load_or_compute(tmp_path / "result.json", pytest.fail)


def test_estimate_effects_splits_difference_into_main_effects():
    means = {"TIGER": 0, "Loss, no alternation": 1, "Alternation, no loss": 10, "SODA-T": 11}
    scores = {name: {"recall": np.full((2, 3), mean)} for name, mean in means.items()}
    effects = estimate_effects(scores, "recall")
    assert {name: effect.over_users.mean for name, effect in effects.items()} == {
        "SODA-T over TIGER": 11,
        "The loss": 1,
        "Alternation": 10,
    }


def test_replace_blocks_changes_only_text_between_markers(page):
    for cell in ("first", r"\1 ±"):
        replace_blocks(page, {"a": format_table(["Name"], [[cell]])})
    assert page.read_text() == PAGE.replace("old", "\n| Name |\n| --- |\n| \\1 ± |\n")


@pytest.mark.parametrize(
    "markers", ["", "<!-- end c --><!-- begin c -->", "<!-- begin c --><!-- end c -->" * 2]
)
def test_replace_blocks_rejects_invalid_markers_without_writing(page, markers):
    page.write_text(PAGE + markers)
    with pytest.raises(soda_jax.SodaError, match="begin c"):
        replace_blocks(page, {"a": "new", "c": "new"})
    assert page.read_text() == PAGE + markers


def test_accuracy_page_has_markers_of_every_generated_table():
    sources = "".join(path.read_text() for path in BENCHMARKS.glob("*/tables.py"))
    names = re.findall(r'"((?:study|records)-[\w-]+)"', sources)
    names += [f"records-{data.lower()}" for data in COMPARISONS]
    names += [f"real-logs-{name}" for name in ("ndcg", "recall", "next-order")]
    names += ["soda-readings", "replay-retail", "replay-games"]
    text = (BENCHMARKS.parent / "docs" / "accuracy.md").read_text()
    markers = re.findall(r"<!-- begin (\S+) -->.*?<!-- end \1 -->", text, re.DOTALL)
    assert sorted(markers) == sorted(names)
