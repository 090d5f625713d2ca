"""Tests of `recommend` by user, into Parquet and with explanations, and of `similar`."""

import json
import shutil

import builders
import pyarrow.parquet as pq
import pytest

from soda_jax import Options, Recommendations, Recommender, add_items
from soda_jax.cli.printing import print_recommendations
from soda_jax.inference.results import Explanation

DATASET = builders.create_small_shop()


def test_recommend_for_user_equals_recommend_for_history(run_command, trained_run):
    history = ",".join(DATASET.item_ids[item] for item in DATASET.log[3:4].items())
    flags = "--run", trained_run, f"--filter=category={DATASET.categories[0]}", "--json"
    expected = json.loads(run_command("recommend", *flags, "--history", history))
    record = json.loads(run_command("recommend", *flags, "--user", DATASET.user_ids[3]))
    assert record == expected | {"user": DATASET.user_ids[3]}
    assert {DATASET.categories[DATASET.item_ids.index(x)] for x in record["items"]} == {
        DATASET.categories[0]
    }


def test_recommend_writes_all_users_to_parquet_as_to_json_lines(run_command, trained_run, tmp_path):
    arguments = "recommend", "--run", trained_run, "--all_users", "--k=2"
    records = list(map(json.loads, run_command(*arguments).splitlines()))
    assert run_command(*arguments, "--out", tmp_path / "all.parquet") == ""
    assert [record["user"] for record in records] == DATASET.user_ids
    assert pq.read_table(tmp_path / "all.parquet").to_pylist() == [
        {"user": x["user"], "item": x["items"][rank], "rank": rank + 1, "score": x["scores"][rank]}
        for x in records
        for rank in range(2)
    ]


def test_recommend_writes_times_of_histories_to_parquet(run_command, trained_run, tmp_path):
    lines = {"user": "a", "history": []}, {"user": "a", "history": ["P001"], "time": "2024-01-01"}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    paths = f"--histories={tmp_path}/in.jsonl", f"--out={tmp_path}/out.parquet"
    run_command("recommend", "--run", trained_run, "--k=1", *paths)
    assert pq.read_table(tmp_path / "out.parquet")["time"].to_pylist() == [None, "2024-01-01"]


def test_recommend_adds_explanations_to_json(run_command, trained_run):
    output = run_command(
        "recommend", "--run", trained_run, "--history=P001,P002", "--explain", "--json"
    )
    explanations = json.loads(output)["explanations"]
    assert [sorted(entry["history"]) for entry in explanations] == [["P001", "P002"]] * 10


def test_print_recommendations_shows_positive_causes_as_plain_text(capsys):
    explanation = Explanation({"b": 1.5, "c": -1.0}, {"Repeats": 0.25, "Decoder": -0.5})
    titles = {"a": "Tea", "b": "[red]Mug\x1b[2J", "c": "Spoon"}
    print_recommendations([], Recommendations(["a"], [-1.0], False, [explanation]), titles)
    lines = [line.strip() for line in capsys.readouterr().out.strip().splitlines()]
    assert lines[-2:] == ["+1.50 after [red]Mug [2J", "Repeats +0.25"]


def test_similar_prints_neighbors_of_item_or_title(run_command, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    add_items(run, {"id": ["new"], "title": ["Novelty\x1b"]}, DATASET.vectors[:1])
    items, scores, _ = Recommender(run).similar("new", Options(3, block=["P001"]))
    flags = "--run", run, "--k=3", "--block=P001"
    record = json.loads(run_command("similar", *flags, "--item=new", "--json"))
    assert record == {"item": "new", "items": items, "scores": scores}
    assert items[0] == "P000"
    assert run_command("similar", *flags, "--like=novelty").startswith("Similar to Novelty :")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["recommend", "--user=a", "--all_users"], "exactly one of"),
        (["recommend", "--user=nobody"], "--skip_unknown"),
        (["recommend", "--history=P001", "--out=a.parquet"], "needs user ids"),
        (["recommend", "--all_users", "--out=a.csv"], "--out is a.csv"),
        (["recommend", "--all_users", "--filter=colour=red"], "choose from categories"),
        (["similar"], "exactly one"),
    ],
)
def test_command_rejects_invalid_flags(run_failing_command, trained_run, arguments, expected):
    assert expected in run_failing_command(*arguments, "--run", trained_run)
