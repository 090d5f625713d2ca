"""Tests of the report's page and tables, on copies of the format fixtures."""

import csv
import dataclasses
import json
import re
from collections import Counter

import numpy as np
import pytest
from builders import FIXTURES
from report_runs import (
    DATA,
    RUN,
    SASREC,
    SASREC_DATA,
    copy_run,
    copy_run_to_dataset,
    create_other_log,
    set_titles,
)
from scipy import stats

from soda_jax import Recommender, SodaError, evaluate, write_report
from soda_jax.data.dataset import Dataset
from soda_jax.report import contents, page, scores
from soda_jax.report.metadata import read_run_metadata
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.located_runs import group_by_log, locate_runs

BASELINES = "popularity", "recent_popularity", "buy_again", "transitions", "item_knn", "ease"


def collect_contents(runs, data):
    return contents.collect_contents(locate_runs(runs, "test", data), "test")


def assert_one_line_error(tmp_path, cause, runs, out="report.html", **arguments):
    with pytest.raises(SodaError, match=cause) as error:
        write_report(runs, tmp_path / "out" / out, **arguments)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def log():
    (log,) = collect_contents([RUN, SASREC], [SASREC_DATA, DATA])
    return log


@pytest.fixture(scope="module")
def page_text(log):
    return page.render_page([log])


@pytest.fixture(scope="module")
def evaluation():
    return evaluate(Recommender.load_as_trained(RUN), data=DATA)


@pytest.fixture(scope="module")
def hits():
    """Whether every user's last item is in the top 10, with seen items ranked."""
    dataset, searcher = Dataset.load(DATA), Recommender.load_as_trained(RUN).searcher
    rankings = searcher.search(dataset.get_holdout("test").histories, 20).items
    pairs = zip(dataset.log.to_lists(), rankings, strict=True)
    return np.array([events[-1] in ranking[:10] for events, ranking in pairs])


def test_report_metrics_equal_evaluate(log, evaluation):
    assert log.names == ["default", "sasrec", *BASELINES]
    rows = {0: evaluation} | {index: evaluation[name] for index, name in enumerate(BASELINES, 2)}
    for index, expected in rows.items():
        for name in expected["exclude_seen"]:
            assert log.scores.seen_ranked.metrics[index][name].mean == pytest.approx(expected[name])
            excluded = log.scores.seen_excluded.metrics[index][name]
            assert excluded.mean == pytest.approx(expected["exclude_seen"][name])


def test_render_page_shows_student_interval(page_text, hits):
    margin = stats.t.ppf(0.975, len(hits) - 1) * hits.std(ddof=1) / len(hits) ** 0.5
    assert f"{hits.mean():.4f} <small>±{margin:.4f}" in page_text


def test_report_subtracts_best_baseline(log, hits, evaluation):
    best = max(evaluation[name]["recall@10"] for name in BASELINES)
    difference = log.scores.seen_ranked.differences[0]["recall@10"]
    assert difference.mean == pytest.approx(hits.mean() - best)


def test_report_groups_match_direct_count(log, hits):
    sequences, table = Dataset.load(DATA).log.to_lists(), log.scores.seen_ranked
    training_counts = Counter(item for events in sequences for item in events[:-2])
    for groups, counts in (
        (table.by_popularity, [training_counts[events[-1]] for events in sequences]),
        (table.by_history, [len(events) - 1 for events in sequences]),
    ):
        assert len(groups.labels) > 2
        assert sum(groups.user_counts) == len(sequences)
        for label, user_count, recall in zip(*groups[:2], groups.recalls[0], strict=True):
            bounds = [int(bound) for bound in re.findall(r"\d+", label)]
            mask = [bounds[0] <= count <= bounds[-1] for count in counts]
            assert (user_count, recall.mean) == (sum(mask), pytest.approx(hits[mask].mean()))


def test_report_scores_run_against_its_item_indices(tmp_path, monkeypatch):
    """The first dataset's catalogue is reversed, so its targets are wrong for the second run."""
    monkeypatch.setattr(scores, "MAX_TARGETS", 100)
    dataset = Dataset.load(DATA)
    reordered = dataclasses.replace(
        dataset, item_ids=list(dataset.item_ids)[::-1], events=899 - dataset.events
    )
    first = copy_run_to_dataset(SASREC, tmp_path / "run", reordered, tmp_path / "data")
    (paired,), (alone,) = (collect_contents(runs, DATA) for runs in ([first, RUN], [RUN]))
    assert alone.scores.seen_ranked.metrics[0]["recall@10"].mean > 0
    assert paired.scores.seen_ranked.metrics[1] == alone.scores.seen_ranked.metrics[0]
    groups, expected = (log.scores.seen_ranked.by_popularity for log in (paired, alone))
    assert groups.recalls[1] == expected.recalls[0]


def test_render_page_names_classes_and_datasets(page_text):
    section = page_text.partition('<section id="settings">')[2]
    classes = re.findall(r'<td class="text">(\w+)\s*<td class="text">(\w+)', section)
    assert classes == [("RqVaeConfig", "GeneratorConfig"), ("None", "SasRecConfig")]
    assert str(DATA) in page_text and str(SASREC_DATA) in page_text


def test_read_run_metadata_qualifies_user_classes(tmp_path):
    tokenizer, backbone = ({"class": name, "module": "lab", "settings": {}} for name in "TB")
    run = copy_run(RUN, tmp_path / "run", tokenizer=tokenizer, backbone=backbone)
    metadata = read_run_metadata(RunDirectory(run))
    assert (metadata.tokenizer, metadata.backbone) == ("lab.T", "lab.B")


def test_write_report_states_sampling_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(scores, "MAX_TARGETS", 40)
    monkeypatch.setattr(scores, "MAX_BASELINE_EVENTS", 400)
    monkeypatch.setattr(contents, "_MAX_TREE_ITEMS", 50)
    for name in ("report.html", "table.tex"):
        write_report(SASREC.with_name("etegrec"), tmp_path / name, "valid", SASREC_DATA)
    text = (tmp_path / "report.html").read_text()
    assert "a random 40 of the 120 targets of the <b>valid</b> split by <b>last_item</b>" in text
    assert "lists 50 of 900 items" in text
    percent = re.search(r"they count a random (.*?)% of its users", text)[1]
    assert 30 < float(percent) < 60
    protocol = (tmp_path / "table.tex").read_text().splitlines()[1]
    assert (
        "split by last\\_item, a random 40 of 120 targets" in protocol
        and f"{percent} percent" in protocol
    )


def test_write_report_explains_too_few_targets(tmp_path):
    dataset = Dataset.load(DATA)
    offsets = np.column_stack([dataset.lengths] * 2)
    dataset = dataclasses.replace(dataset, split_offsets=offsets)
    run = copy_run_to_dataset(SASREC, tmp_path / "run", dataset, tmp_path / "data")
    assert_one_line_error(tmp_path, "has 0 target", run, "table.csv")
    write_report(run, tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "The test split by first_event has 0 target" in text and "Recall@10" not in text


def test_write_report_describes_sasrec_without_titles_validation_or_data(tmp_path, caplog):
    run = copy_run(SASREC, tmp_path / "run", data=str(tmp_path / "missing"))
    set_titles(run, "")
    first_epoch = (run / "metrics.jsonl").read_text().splitlines()[0]
    assert "valid_ndcg@10" not in json.loads(first_epoch)
    (run / "metrics.jsonl").write_text(first_epoch)
    write_report(run, tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "--data DIRECTORY" in text and "without validation" in text
    assert "no scores for missing" in caplog.text
    assert re.findall('<section id="(.*?)"', text) == ["learning", "samples", "settings"]
    assert re.search(r"<li><bdi>P\d+<", text)


def test_group_by_log_distinguishes_datasets_recorded_at_one_path(tmp_path):
    runs = [copy_run(run, tmp_path / run.name, data=str(tmp_path / "x")) for run in (RUN, SASREC)]
    names = [f"x ({Dataset.load(data).fingerprint[:12]})" for data in (DATA, SASREC_DATA)]
    assert list(group_by_log(locate_runs(runs, "test", None))) == names


def test_report_command_writes_csv_with_baselines(run_command, evaluation, tmp_path):
    other = copy_run_to_dataset(SASREC, tmp_path / "popularity", create_other_log(), tmp_path / "b")
    out = tmp_path / "table.csv"
    run_command("report", f"--run={RUN},{other}", f"--data={tmp_path / 'b'},{DATA}", f"--out={out}")
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert Counter((row["log"], row["method"], row["seeds"]) for row in rows) == {
        ("data", "default", "1"): 30,
        ("b", f"{tmp_path.name}/popularity", "1"): 30,
    } | {(log, name, ""): 30 for log in ("data", "b") for name in BASELINES}

    def get_expected_mean(row, method):
        metrics = evaluation.get(method, evaluation)
        return (metrics["exclude_seen"] if row["exclude_seen"] == "True" else metrics)[
            row["metric"]
        ]

    for row in rows[: 7 * 30]:
        mean = get_expected_mean(row, row["method"])
        assert float(row["mean"]) == pytest.approx(mean, abs=1e-15)
        if row["method"] == "default":
            difference = mean - get_expected_mean(row, row["base"])
            assert float(row["difference"]) == pytest.approx(difference)
            assert "coverage" in row["metric"] or 0 <= float(row["p_over_users"]) <= 1


def test_write_report_writes_latex_block_per_protocol(evaluation, tmp_path):
    write_report(RUN, tmp_path / "table.tex", data=DATA)
    _, ranked, excluded = (tmp_path / "table.tex").read_text().split("\\midrule\n")
    rows = {"default": evaluation} | {name: evaluation[name] for name in BASELINES}
    for block, label in ((ranked, "ranked"), (excluded, "excluded")):
        heading, *lines = block.splitlines()[:8]
        assert f"Seen items {label}" in heading
        means = [
            (row if block is ranked else row["exclude_seen"])["ndcg@20"] for row in rows.values()
        ]
        for line, name, mean in zip(lines, rows, means, strict=True):
            cell = rf"\textbf{{{mean:.4f}}}" if mean == max(means) else f"{mean:.4f}"
            assert line.replace("\\_", "_").startswith(f"{name} & ") and line.endswith(
                rf" & {cell} \\"
            )


@pytest.mark.parametrize(
    ("runs", "arguments", "cause"),
    [
        ([RUN, RUN / "refit"], {}, "is a refit"),
        (FIXTURES / "format_2/unfinished", {}, "not finished"),
        (FIXTURES / "absent", {}, "no run.json"),
        ([], {}, "run is missing"),
        (RUN, {"data": SASREC_DATA}, "is not the data"),
        (RUN, {"split": "train"}, "choose valid or test"),
        (RUN, {"out": "table.xlsx"}, "ends in .html, .csv or .tex"),
        ([RUN, SASREC], {"out": "table.csv", "data": DATA}, "no longer at"),
    ],
)
def test_write_report_rejects_invalid_argument(tmp_path, monkeypatch, runs, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Recommender, "load_as_trained")
    assert_one_line_error(tmp_path, cause, runs, **arguments)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "tokenizer_health.json", "items.parquet", "run.json"]
)
def test_write_report_rejects_truncated_file(tmp_path, name):
    run = copy_run(RUN, tmp_path / "run")
    (run / name).write_bytes((RUN / name).read_bytes()[:50])
    assert_one_line_error(tmp_path, "is corrupt", run)


def test_write_report_preserves_other_files(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html>\n<p>Mine")
    for out in (tmp_path / "index.html", tmp_path):
        with pytest.raises(SodaError, match="is not a report"):
            write_report(RUN, out)
    assert (tmp_path / "index.html").read_text().endswith("Mine")
