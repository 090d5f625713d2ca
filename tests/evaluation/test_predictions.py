"""Tests of the exchange of histories and predictions with another system."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from builders import FIXTURES
from scipy import stats

from soda_jax import Recommender, SodaError, evaluate, write_histories
from soda_jax.data.dataset import Dataset
from soda_jax.data.protocols import split_dataset
from soda_jax.evaluation import held_out, predictions
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.runs.directory import RunDirectory

RUN, DATA = FIXTURES / "format_2/sasrec", FIXTURES / "format_2/data"
ITEM_IDS = ["a", "b", "c", "007"]
JANUARY = 1_704_067_200


def create_dataset():
    """The test targets of u are on days 2 and 3, and those of 1 and w on day 2."""
    days = np.array([0, 2, 3, 0, 2, 0, 2])
    columns = {
        "time": (JANUARY + 86400 * days) * 10**6,
        "type": np.array([1, -1, 0, 0, 0, 0, 0], np.int32),
        "rating": np.array([4.5, np.nan, 1, 1, 1, 1, 1], np.float32),
    }
    log = ["u", "1", "w"], np.array([3, 2, 2]), np.array([0, 1, 2, 3, 0, 1, 1], np.int32)
    dataset = Dataset(*[ITEM_IDS] * 3, *log, event_columns=columns, event_types=["buy", "view"])
    return split_dataset(dataset, "time", ((JANUARY + 1) * 10**6, (JANUARY + 2) * 10**6))


DATASET = create_dataset()
HELD_OUT = HeldOutSet.from_dataset(DATASET, "test")


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load_rankings(path, targets=HELD_OUT, exclude_seen=False):
    """Return one string per target, in which 0 is the item 007 and - is no item."""
    rankings = predictions.load_predictions(path, DATASET, targets).rankings[exclude_seen]
    return ["".join("abc0-"[item] for item in row).rstrip("-") for row in rankings]


def test_load_predictions_applies_one_list_to_all_targets_of_user(tmp_path):
    lists = {"u": ["x", "a", "a", "c", "b"], 1: ["007", 7], "stranger": ["a"]}
    path = write_lines(tmp_path / "p.jsonl", *({"user": u, "items": x} for u, x in lists.items()))
    assert load_rankings(path) == ["-a-cb", "-a-cb", "0", ""]
    assert load_rankings(path, exclude_seen=True) == ["--cb", "--c", "", ""]
    assert predictions.load_predictions(path, DATASET, HELD_OUT).counts == {
        "missing_targets": 1,
        "missing_users": 1,
        "unused_lists": 1,
        "unknown_items": 2,
    }


def test_load_predictions_takes_latest_list_that_is_not_after_target(tmp_path):
    path = write_lines(
        tmp_path / "p.jsonl",
        {"user": "u", "time": "2024-01-04T01:00:00+01:00", "items": ["c"]},
        {"user": "u", "time": JANUARY + 86400, "items": ["b"]},
        {"user": "w", "time": "2024-01-03T00:00:01Z", "items": ["b"]},
    )
    assert load_rankings(path) == ["b", "c", "", ""]


def test_load_predictions_matches_lists_without_times_in_order(tmp_path):
    path = write_lines(tmp_path / "p.jsonl", *({"user": "u", "items": [x]} for x in "ba"))
    assert load_rankings(path) == ["b", "a", "", ""]


def test_load_predictions_moves_up_items_from_beyond_cutoff(tmp_path):
    path = write_lines(tmp_path / "p.jsonl", {"user": "u", "items": ["a", *"x" * 19, "c"]})
    assert load_rankings(path)[0] == "a"
    assert load_rankings(path, exclude_seen=True)[0] == "-" * 19 + "c"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("order", [{"rank": [10, 9, 1, 1]}, {"Score": [-1.5, 0.5, 2, 2]}])
def test_load_predictions_reads_long_table(tmp_path, suffix, order):
    times = pd.to_datetime(["2024-01-03", "2024-01-03", "2024-01-04", "2024-01-03"])
    table = {"user_id": ["u", "u", "u", "1"], "item": ["a", "007", "c", "b"], "time": times}
    getattr(pd.DataFrame(table | order), f"to_{suffix}")(tmp_path / f"p.{suffix}")
    assert load_rankings(tmp_path / f"p.{suffix}") == ["0a", "c", "b", ""]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.jsonl", '{"user": "x", "items": ["a"]}', "no list for any of the 4 targets"),
        ("p.jsonl", "\n", "no list for any"),
        ("p.jsonl", '{"user": "u", "items": [0, 1]}', "no item of the catalogue"),
        ("p.jsonl", '\n{"user": null, "items": ["a"]}', "Line 2 of .* does not have the format"),
        ("p.jsonl", '{"user": "u", "items": ["\\ud800"]}', "Line 1 of"),
        ("p.jsonl", '{"user": "u", "items": ["a"], "time": "noon"}', "invalid time 'noon'"),
        ("p.jsonl", '{"user": "u", "items": ["a"]}\n' * 3, "3 lists for a user with 2 target"),
        ("p.jsonl", '{"user": "u", "items": ["a"], "time": 5}\n' * 2, "distinct `time`"),
        ("p.csv", "user,item\nu,a\n", "expected user, item, and rank or score"),
        ("p.csv", "user,item,score\nu,a,1\nu,b,high\n", "numeric score in data row 2"),
    ],
)
def test_load_predictions_rejects_invalid_file(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(SodaError, match=cause):
        load_rankings(tmp_path / name)


@pytest.fixture
def small_run(tmp_path):
    DATASET.save(tmp_path / "data")
    run = shutil.copytree(RUN, tmp_path / "run")
    fields = {"data": str(tmp_path / "data"), "data_fingerprint": DATASET.fingerprint}
    RunDirectory(run).update_manifest(**fields)
    return run


def test_write_histories_writes_events_before_each_target(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "MIN_TARGET_COUNT", 1)
    monkeypatch.setattr(held_out, "MIN_USER_COUNT", 1)
    monkeypatch.setattr(predictions, "_EVENTS_PER_BLOCK", 3)
    assert write_histories(small_run, tmp_path / "h.jsonl") == 4
    records = list(map(json.loads, (tmp_path / "h.jsonl").read_text().splitlines()))
    assert [(record["user"], *record["history"]) for record in records] == [
        ("u", "a"),
        ("u", "a", "b"),
        ("1", "007"),
        ("w", "b"),
    ]
    assert records[1] == {
        "user": "u",
        "history": ["a", "b"],
        "times": ["2024-01-01T00:00:00Z", "2024-01-03T00:00:00Z"],
        "event_types": ["view", None],
        "ratings": [4.5, None],
        "time": "2024-01-04T00:00:00Z",
    }


def test_write_histories_preserves_existing_file(tmp_path):
    (tmp_path / "p.jsonl").write_text("mine")
    with pytest.raises(SodaError, match="already exists"):
        write_histories(RUN, tmp_path / "p.jsonl", data=DATA)
    assert (tmp_path / "p.jsonl").read_text() == "mine"


def test_evaluate_command_rejects_too_few_targets(run_failing_command, small_run):
    assert "has 4 target(s) of 3 user(s)" in run_failing_command("evaluate", "--run", small_run)


def test_evaluate_command_scores_own_recommendations_like_run(run_command, tmp_path):
    histories, path = tmp_path / "h.jsonl", tmp_path / "p.jsonl"
    command = "evaluate", f"--run={RUN}", f"--data={DATA}"
    run_command(*command, f"--write_histories={histories}")
    flags = f"--histories={histories}", "--k=20", "--noexclude_seen"
    path.write_text(run_command("recommend", f"--run={RUN}", *flags))
    lines = run_command(*command, f"--predictions={path}").splitlines()
    assert lines[0].startswith("Test split by last_item, 120 targets of 120 users")
    run, other = (line.split()[-9:] for line in lines[4:6])
    assert lines[5].startswith("Predictions") and run == other and float(run[2]) > 0


def test_evaluate_tests_run_against_predictions_over_users(tmp_path):
    dataset, recommender = Dataset.load(DATA), Recommender(RUN)
    logs = [[dataset.item_ids[item] for item in log] for log in dataset.log.to_lists()]
    records = ({"user": dataset.user_ids[user], "items": logs[user][-1:]} for user in range(30))
    path = write_lines(tmp_path / "p.jsonl", *records)
    results = evaluate(recommender, data=DATA, baselines=False, predictions=path)
    assert list(results["paired_tests"]) == ["predictions"] and "popularity" not in results
    assert results["predictions"]["mrr@5"] == 30 / 120
    assert results["prediction_counts"]["missing_users"] == 90
    for exclude_seen in (False, True):
        lists = recommender.recommend([log[:-1] for log in logs], 10, exclude_seen)
        hits = [log[-1] in result.items for log, result in zip(logs, lists, strict=True)]
        other_hits = [
            user < 30 and not (exclude_seen and log[-1] in log[:-1])
            for user, log in enumerate(logs)
        ]
        test = stats.ttest_rel(np.array(hits, float), np.array(other_hits, float))
        low, high = test.confidence_interval()
        tests = results["paired_tests"]["predictions"]
        assert (tests["exclude_seen"] if exclude_seen else tests)["recall@10"] == pytest.approx(
            {"difference": (low + high) / 2, "margin": (high - low) / 2, "p": test.pvalue}
        )
