"""Tests of `compare` and its tables, on copies of the format fixtures."""

import csv
import dataclasses
import functools
import json
import math
import shutil
import weakref

import numpy as np
import pytest
from builders import FIXTURES
from scipy import stats

from soda_jax import Recommender, SodaError, compare
from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.io.arrays import load_arrays, save_arrays
from soda_jax.io.manifests import write_manifest
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import RunItems, load_items, save_items
from soda_jax.runs.metrics_log import read_best_validation

SODA, SODA_DATA = FIXTURES / "format_1/run", FIXTURES / "format_1/data"
# The same log, with imported IDs.
SASREC, SASREC_DATA = FIXTURES / "format_2/sasrec", FIXTURES / "format_2/data"
METRICS = [
    f"{name}@{cutoff}" for name in ("recall", "ndcg", "precision", "mrr") for cutoff in (5, 10, 20)
]


def copy_run(run, destination, dataset=None, data=None):
    """Copy `run` as if it had been trained on `dataset`, which is saved at `data`."""
    shutil.copytree(run, destination)
    if dataset:
        dataset.save(data)
        RunDirectory(destination).update_manifest(
            data=str(data), data_fingerprint=dataset.fingerprint
        )
    return destination


def copy_run_with_reversed_catalogue(destination, data):
    dataset = Dataset.load(SODA_DATA)
    order = np.arange(len(dataset.item_ids))[::-1]
    strings = {name: list(getattr(dataset, name))[::-1] for name in ("item_ids", "titles", "texts")}
    dataset = dataclasses.replace(
        dataset,
        **strings,
        vectors=dataset.vectors[order],
        events=order[dataset.events].astype(np.int32),
    )
    directory = RunDirectory(copy_run(SODA, destination, dataset, data))
    ids = load_items(directory).semantic_ids[order]
    save_items(directory, RunItems(Strings(dataset.item_ids), Strings(dataset.titles), ids))
    arrays = dict(load_arrays(SODA / "vectors.safetensors"))
    arrays["vectors"] = arrays["vectors"][order]
    if "by_popularity" in arrays:
        arrays["by_popularity"] = order[arrays["by_popularity"]].astype(np.int32)
    save_arrays(destination / "vectors.safetensors", arrays)
    return destination


@functools.cache
def compute_expected_ndcg(run, data, exclude_seen=False):
    """Return NDCG@20 per user, from `recommend` and external item ids."""
    dataset = Dataset.load(data)
    logs = [[dataset.item_ids[item] for item in log] for log in dataset.log.to_lists()]
    results = Recommender(run).recommend(
        [log[:-1] for log in logs], 20, exclude_seen, dataset.user_ids
    )
    return np.array(
        [
            1 / math.log2(result.items.index(log[-1]) + 2) if log[-1] in result.items else 0
            for log, result in zip(logs, results, strict=True)
        ]
    )


def compute_margin(values):
    return stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two logs, `beauty` and `pets`, each with the runs `soda` and `sasrec`."""
    root, beauty = tmp_path_factory.mktemp("logs"), Dataset.load(SODA_DATA)
    events = beauty.events.copy()
    ends = np.cumsum(beauty.lengths)
    events[ends - 1], events[ends - 2] = events[ends - 2], events[ends - 1]
    for name, dataset in (("beauty", beauty), ("pets", dataclasses.replace(beauty, events=events))):
        for method, run in (("soda", SODA), ("sasrec", SASREC)):
            copy_run(run, root / name / method, dataset, root / name / "data")
    return root


@pytest.fixture(scope="module")
def two_log_results(root):
    groups = {
        "soda": [root / "beauty/soda"],
        "sasrec": [root / "beauty/sasrec", root / "pets/sasrec"],
        "mixed": [root / "pets/soda", root / "beauty/sasrec", root / "pets/sasrec"],
    }
    return compare(groups, out=root / "table.csv")


@pytest.fixture
def forbid_scoring(monkeypatch):
    monkeypatch.delattr(Recommender, "load_as_trained")


def test_compare_pairs_runs_whose_datasets_differ_in_imported_ids():
    results = compare({"a": [SODA], "b": [SASREC]}, data=[SASREC_DATA, SODA_DATA])
    base, other = compute_expected_ndcg(SODA, SODA_DATA), compute_expected_ndcg(SASREC, SASREC_DATA)
    assert list(results) == [
        "split",
        "protocol",
        "targets",
        "users",
        "exclude_seen",
        "runs",
        "logs",
    ]
    assert (results["protocol"], results["targets"]) == ("last_item", 120)
    assert (results["split"], results["users"], results["exclude_seen"]) == ("test", 120, False)
    assert list(results["runs"]["a"]) == ["seeds", *METRICS]
    assert results["runs"]["a"]["ndcg@20"] == pytest.approx(
        {"mean": base.mean(), "margin_over_users": compute_margin(base), "margin_over_seeds": None}
    )
    assert results["runs"]["b"]["ndcg@20"]["difference"] == pytest.approx(
        {
            "mean": other.mean() - base.mean(),
            "margin_over_users": compute_margin(other - base),
            "p_over_users": stats.ttest_rel(other, base).pvalue,
            "margin_over_seeds": None,
            "p_over_seeds": None,
        }
    )


def test_compare_scores_reordered_catalogue_against_its_targets(tmp_path):
    run = copy_run_with_reversed_catalogue(tmp_path / "run", tmp_path / "data")
    results = compare({"a": [SODA], "b": [run]}, data=SODA_DATA)["runs"]["b"]["ndcg@20"]
    assert results["mean"] == pytest.approx(compute_expected_ndcg(SODA, SODA_DATA).mean())
    assert results["mean"] > 0
    assert results["difference"]["margin_over_users"] == 0


def test_compare_excludes_seen_items():
    results = compare({"a": SODA}, data=SODA_DATA, exclude_seen=True)
    expected = compute_expected_ndcg(SODA, SODA_DATA, exclude_seen=True).mean()
    assert expected != compute_expected_ndcg(SODA, SODA_DATA).mean()
    assert results["runs"]["a"]["ndcg@20"]["mean"] == pytest.approx(expected)


def test_compare_splits_groups_by_log(two_log_results, root):
    assert list(two_log_results) == ["split", "exclude_seen", "logs"]
    assert {
        name: (log["data"], log["base"], {key: run["seeds"] for key, run in log["runs"].items()})
        for name, log in two_log_results["logs"].items()
    } == {
        "beauty/data": (str(root / "beauty/data"), "soda", {"soda": 1, "sasrec": 1, "mixed": 1}),
        "pets/data": (str(root / "pets/data"), "sasrec", {"sasrec": 1, "mixed": 2}),
    }


def test_compare_pairs_and_averages_within_one_log(two_log_results, root):
    soda, sasrec = (compute_expected_ndcg(run, root / "pets/data") for run in (SODA, SASREC))
    runs, average = two_log_results["logs"]["pets/data"]["runs"], (soda + sasrec) / 2
    mixed = runs["mixed"]["ndcg@20"]
    assert "difference" not in runs["sasrec"]["ndcg@20"]
    assert mixed["mean"] == pytest.approx(average.mean())
    assert mixed["margin_over_seeds"] == pytest.approx(compute_margin([soda.mean(), sasrec.mean()]))
    assert mixed["difference"]["p_over_users"] == pytest.approx(
        stats.ttest_rel(average, sasrec).pvalue
    )


def test_compare_writes_csv_with_full_precision(two_log_results, root):
    rows = {(row["log"], row["method"], row["metric"]): row for row in read_csv(root / "table.csv")}
    statistics = two_log_results["logs"]["pets/data"]["runs"]["mixed"]["ndcg@20"]
    difference = statistics["difference"]
    assert len(rows) == 5 * len(METRICS)
    assert rows["pets/data", "sasrec", "ndcg@20"]["base"] == ""
    assert rows["pets/data", "mixed", "ndcg@20"] == {
        "log": "pets/data",
        "method": "mixed",
        "metric": "ndcg@20",
        "mean": repr(statistics["mean"]),
        "margin_over_users": repr(statistics["margin_over_users"]),
        "margin_over_seeds": repr(statistics["margin_over_seeds"]),
        "base": "sasrec",
        "difference": repr(difference["mean"]),
        "difference_margin_over_users": repr(difference["margin_over_users"]),
        "difference_margin_over_seeds": "",
        "p_over_users": repr(difference["p_over_users"]),
        "p_over_seeds": "",
        "split": "test",
        "exclude_seen": "False",
        "seeds": "2",
        "users": "120",
        "held_out_users": "120",
        "training_fraction": "1.0",
        "data": str(root / "pets/data"),
        "runs": f"{root}/pets/soda,{root}/pets/sasrec",
        "protocol": "last_item",
        "targets": "120",
        "held_out_targets": "120",
    }


def test_compare_loads_dataset_once_and_one_model_at_a_time(root, monkeypatch):
    load_dataset, load_run, locations, searchers = Dataset.load, Recommender.load_as_trained, [], []

    def record_dataset(location):
        locations.append(str(location))
        return load_dataset(location)

    def record_run(run):
        assert not any(reference() for reference in searchers)
        recommender = load_run(run)
        searchers.append(weakref.ref(recommender.searcher))
        return recommender

    monkeypatch.setattr(Dataset, "load", record_dataset)
    monkeypatch.setattr(Recommender, "load_as_trained", record_run)
    runs = [root / "pets/sasrec", root / "beauty/sasrec"]
    compare({"a": runs, "b": runs[1:]}, data=root / "pets/data")
    assert locations == [str(root / "pets/data"), str(root / "beauty/data")]
    assert len(searchers) == 3


def test_compare_command_takes_best_trial_of_sweep(run_command, root, tmp_path):
    for name in "ab":
        copy_run(root / "beauty/soda", tmp_path / name)
    write_manifest(tmp_path / "sweep.json", {"trials": [], "best": {"runs": ["a", "b"]}})
    runs = f"--runs={root / 'beauty/sasrec'},{tmp_path}"
    results = json.loads(run_command("compare", runs, "--split=valid", "--json"))
    base, swept = results["runs"].values()
    assert swept["seeds"] == 2
    assert swept["ndcg@10"]["mean"] == pytest.approx(read_best_validation(SODA)["valid_ndcg@10"])
    difference = swept["ndcg@10"]["difference"]["mean"]
    assert difference == pytest.approx(swept["ndcg@10"]["mean"] - base["ndcg@10"]["mean"])


def test_compare_command_prints_sections_and_writes_latex(run_command, root, tmp_path):
    runs = f"--runs=ours={SODA},ours={root}/pets/soda,other={SASREC}"
    out = tmp_path / "table.tex"
    printed = run_command("compare", runs, f"--data={SASREC_DATA},{SODA_DATA}", f"--out={out}")
    assert f"Log format_1/data ({SODA_DATA})" in printed
    assert printed.count("Test split by last_item, 120 targets of 120 users") == 4
    assert "Log pets/data" in printed
    assert printed.count("p, users") == 4
    ours, other = (line.split(" & ") for line in out.read_text().splitlines()[-4:-2])
    assert (ours[0], other[0], other[7]) == ("ours", "other", "--")
    assert (
        ours[-1] == rf"\textbf{{{compute_expected_ndcg(SODA, root / 'pets/data').mean():.4f}}} \\"
    )


@pytest.mark.usefixtures("forbid_scoring")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"out": "table.xlsx"}, "ends in .csv or .tex"),
        ({"out": "gs://bucket/table.csv"}, "is not local"),
        ({"out": "notes.csv"}, "is not a table"),
        ({"out": "paper.tex"}, "is not a table"),
        ({"out": "directory.csv"}, "is not a table"),
        ({"out": "notes.csv/table.csv"}, "is not a writable directory"),
        ({"groups": {}}, "`groups` is empty"),
        ({"groups": {"a": [SODA], "b": []}}, "'b' is empty"),
        ({"groups": {"a": [SODA, FIXTURES / "format_3/default/refit"]}}, "cannot be scored"),
        ({"groups": {"a": [SODA, FIXTURES / "format_2/unfinished"]}}, "not finished"),
        ({"groups": {"a": [SODA, SASREC]}}, "no longer at"),
        ({"data": [SODA_DATA, SASREC_DATA]}, "is not the data"),
        ({"split": "train"}, "choose valid or test"),
    ],
)
def test_compare_rejects_invalid_argument_before_scoring(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "directory.csv").mkdir()
    for name in ("notes.csv", "paper.tex"):
        (tmp_path / name).write_text("log,method")
    with pytest.raises(SodaError, match=cause):
        compare(**{"groups": {"a": [SODA]}, "data": SODA_DATA, "out": "new.csv"} | arguments)
    assert [path.read_text() for path in tmp_path.iterdir() if path.is_file()] == ["log,method"] * 2


@pytest.mark.usefixtures("forbid_scoring")
def test_compare_rejects_too_few_targets(tmp_path):
    dataset = Dataset.load(SODA_DATA)
    offsets = np.column_stack([dataset.lengths] * 2)
    offsets[0] -= 1
    dataset = dataclasses.replace(dataset, split_offsets=offsets)
    with pytest.raises(SodaError, match="test split by first_event has 1 target"):
        compare({"a": copy_run(SODA, tmp_path / "run", dataset, tmp_path / "data")})
