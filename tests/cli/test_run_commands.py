"""Tests of `evaluate`, `recommend` and `convert`."""

import contextlib
import functools
import io
import json
import shutil

import builders
import numpy as np
import pytest
from builders import TINY_GIN, get_exit_status

DATASET = builders.create_small_shop()


@pytest.fixture(scope="module")
def evaluate_run(trained_run):
    """Return a cached function from flags to the results of `evaluate --json`."""

    @functools.cache
    def get_results(*flags):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert get_exit_status("evaluate", "--run", trained_run, "--json", *flags) == 0
        return json.loads(output.getvalue())

    return get_results


@pytest.fixture(scope="module")
def moved_run(trained_run, tmp_path_factory):
    """Copy the run without its checkpoints, and point it to a missing dataset."""
    directory = tmp_path_factory.mktemp("moved")
    run = shutil.copytree(
        trained_run, directory / "run", ignore=shutil.ignore_patterns("checkpoints")
    )
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"data": str(directory / "missing")}))
    return run


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_evaluate_recall_matches_recommend_output(
    run_command, evaluate_run, trained_run, tmp_path, exclude_seen
):
    sequences = [[DATASET.item_ids[index] for index in row] for row in DATASET.log.to_lists()]
    requests = [
        json.dumps({"user": user, "history": sequence[:-1]})
        for user, sequence in zip(DATASET.user_ids, sequences, strict=True)
    ]
    path = tmp_path / "histories.jsonl"
    path.write_text("\n".join(requests))
    flag = "--exclude_seen" if exclude_seen else "--noexclude_seen"
    output = run_command("recommend", "--run", trained_run, "--histories", path, flag)
    responses = [json.loads(line) for line in output.splitlines()]
    assert [response["user"] for response in responses] == DATASET.user_ids
    hits = [
        sequence[-1] in response["items"]
        for sequence, response in zip(sequences, responses, strict=True)
    ]
    metrics = evaluate_run()["exclude_seen"] if exclude_seen else evaluate_run()
    assert metrics["recall@10"] == pytest.approx(np.mean(hits))


def test_evaluate_unconstrained_reports_invalid_ids_and_lower_recall(evaluate_run):
    unconstrained = evaluate_run("--noconstrained")
    assert 0 < unconstrained["invalid@10"] < 1
    assert 0 < unconstrained["recall@10"] < evaluate_run()["recall@10"]


def test_evaluate_sampling_reports_higher_entropy(evaluate_run):
    assert evaluate_run("--temperature=3")["entropy@10"] > evaluate_run()["entropy@10"]


def test_evaluate_prints_invalid_id_rate(run_command, trained_run):
    assert "without an item" in run_command("evaluate", "--run", trained_run, "--noconstrained")


def test_evaluate_rejects_unconstrained_sampling(run_failing_command, trained_run):
    flags = "--noconstrained", "--temperature=1"
    assert "IDs of items" in run_failing_command("evaluate", "--run", trained_run, *flags)


def test_evaluate_requires_data_flag_for_moved_run(run_failing_command, moved_run):
    assert "--data" in run_failing_command("evaluate", "--run", moved_run)


def test_evaluate_accepts_moved_run_with_data_flag(run_command, moved_run, shop_data):
    assert "Popularity" in run_command("evaluate", "--run", moved_run, "--data", shop_data)


def test_evaluate_rejects_newer_run_format(run_failing_command, tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 999}')
    assert "upgrade" in run_failing_command("evaluate", "--run", tmp_path)


def test_recommend_ranks_k_distinct_unseen_items(run_command, moved_run):
    history = ",".join(DATASET.item_ids[:850])
    output = run_command("recommend", "--run", moved_run, "--history", history, "--k=50", "--json")
    response = json.loads(output)
    assert sorted(response["items"]) == DATASET.item_ids[850:]
    assert response["scores"] == sorted(response["scores"], reverse=True)


def test_recommend_prints_history_titles(run_command, moved_run):
    assert DATASET.titles[3] in run_command("recommend", "--run", moved_run, "--history", "P003")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--history=P001,unknown"], "'unknown'"),
        (["--history=P001", "--block=unknown"], "block list"),
        (["--like=zzz"], "No title"),
        (["--like=premium"], "titles fit"),
        (["--history=P001", "--mesh=data=7"], "does not fit"),
        (["--history=P001", "--mesh=data"], "AXIS=SIZE"),
        (["--history=P001", "--k=0"], "1 item or more"),
        (["--history=P001", "--k=many"], "many"),
        (["--histroy=P001"], "Did you mean --history?"),
        (["--history=P001", "--gin.SEED=1"], "no flag"),
        (["--histories", TINY_GIN], "Line 1"),
        (["--histories=missing.jsonl"], "missing.jsonl"),
        (["--history=P001", "--temperature=-1"], "0 or more"),
        ([], "exactly one of --history"),
    ],
)
def test_recommend_rejects_invalid_flags(run_failing_command, trained_run, arguments, expected):
    assert expected in run_failing_command("recommend", "--run", trained_run, *arguments)


@pytest.mark.parametrize(
    "name", ["run.json", "recommender.safetensors", "vectors.safetensors", "items.parquet"]
)
def test_recommend_rejects_truncated_run_file(run_failing_command, trained_run, tmp_path, name):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:100])
    assert "corrupt" in run_failing_command("recommend", "--run", run, "--history=P001")


def test_convert_rejects_one_pass_model(run_failing_command, trained_run, tmp_path):
    flags = "--source", trained_run, "--out", tmp_path / "checkpoint_0"
    assert "one-pass" in run_failing_command("convert", *flags)
