"""Updates of a default run on a generated log with times, and of released runs."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import FIXTURES, get_exit_status, load_tiny_default

import soda_jax
from soda_jax import Recommender, SodaError, add_items, rollback, semantic_ids, update
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.drift import find_drift
from soda_jax.evaluation.new_events import select_new_targets
from soda_jax.runs import versions
from soda_jax.runs.directory import RunDirectory, lock_run_directory
from soda_jax.runs.event_log import load_event_log
from soda_jax.workflows.new_items import limit_siblings

START, DAY, ITEM_COUNT = 1_700_000_000, 86_400, 60


def generate_events(days, successors):
    """On each of three days, a user buys an even item, and a minute later its successor."""
    rng, rows = np.random.default_rng(days[0]), []
    for user in range(200):
        for day in rng.choice(days, 3, replace=False):
            item, time = 2 * int(rng.integers(ITEM_COUNT // 2)), START + int(day) * DAY + user
            rows.append((f"u{user}", str(item), time))
            rows.append((f"u{user}", successors.get(item, str(item + 1)), time + 60))
    return pa.table(
        dict(zip(("user", "item", "timestamp"), map(list, zip(*rows, strict=True)), strict=True))
    )


FIRST_EVENTS = generate_events(range(50), {})
NEW_EVENTS = generate_events(range(50, 55), {0: "new", 2: "new", 4: "new"})


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("first") / "run"
    recipe = load_tiny_default(**{"Recipe.validation_users": 0})
    soda_jax.fit(FIRST_EVENTS, out=run, recipe=recipe, refit=False)
    shutil.rmtree(f"{run}-data")
    return run


@pytest.fixture(scope="module")
def updated_run(first_run, tmp_path_factory):
    run = shutil.copytree(first_run, tmp_path_factory.mktemp("updated") / "run")
    add_items(run, withdraw=["7"])
    pq.write_table(pa.concat_tables([FIRST_EVENTS[-100:], NEW_EVENTS]), run.parent / "new.parquet")
    assert (
        get_exit_status("update", "--run", run, "--interactions", run.parent / "new.parquet") == 0
    )
    return run


@pytest.fixture
def run(updated_run, tmp_path):
    return shutil.copytree(updated_run, tmp_path / "run")


def list_eligible_items(run):
    return set(Recommender(run).recommend([[]], k=100)[0].items)


def get_version(run):
    return Recommender(run).directory.read_manifest().version


def retitle_item(run, title):
    return update(run, items={"id": ["0"], "title": [title]})


def test_update_keeps_ids_and_gives_new_item_its_own(first_run, updated_run):
    before, after = (semantic_ids(x).to_pylist() for x in (first_run, updated_run))
    assert after[:-1] == before
    assert after[-1]["id"] == "new"
    assert after[-1]["semantic_id"] not in [row["semantic_id"] for row in before]


def test_update_teaches_generator_new_item(updated_run):
    recommender = Recommender(updated_run)
    history = soda_jax.History(["2"], [START + 56 * DAY], START + 56 * DAY + 60)
    sequences = recommender.history_encoder.encode_histories([("", history)], False)
    items = recommender.searcher.search(sequences, recommender.beam, rescore=False).items
    assert ITEM_COUNT in items[0, :2]
    assert "new" in recommender.recommend([history], k=3)[0].items


def test_update_records_score_of_previous_model(first_run, updated_run):
    (record,) = RunDirectory(updated_run).read_manifest().updates
    assert (record["events"], record["duplicates"], record["items"]) == (1200, 100, 1)
    recommender, events = Recommender(first_run), {}
    for row in sorted(
        FIRST_EVENTS.to_pylist() + NEW_EVENTS.to_pylist(), key=lambda x: x["timestamp"]
    ):
        events.setdefault(row["user"], []).append((row["item"], row["timestamp"]))
    histories = [
        soda_jax.History(*zip(*rows[:index], strict=True), rows[index][1])
        for rows in events.values()
        for index in range(6, 12)
    ]
    results = recommender.recommend(histories, block=["7"], skip_unknown=True)
    targets = [item for rows in events.values() for item, _ in rows[6:]]
    hits = [target in result.items for target, result in zip(targets, results, strict=True)]
    # The update removes seen items after its search, so a few candidates differ.
    assert record["score"]["exclude_seen"]
    assert record["score"]["recall@10"] == pytest.approx(np.mean(hits), abs=0.005)


def test_update_replaces_oldest_mixer(first_run, updated_run):
    before, after = (
        RunDirectory(run).get_serving_run().read_manifest().mixers
        for run in (first_run, updated_run)
    )
    assert len(after) == len(before)
    assert after[-1]["weights"] != before[-1]["weights"]


def test_update_counts_repeated_events_once(run, run_command):
    flags = "--run", run, "--interactions", run.parent / "all.parquet", "--json"
    pq.write_table(pa.concat_tables([FIRST_EVENTS, NEW_EVENTS]), flags[3])
    record = json.loads(run_command("update", *flags))
    assert (record["version"], record["events"], record["duplicates"]) == (1, 0, 2400)


def test_withdrawals_survive_updates_and_rollbacks(run, run_command):
    all_items = {"new", *map(str, range(ITEM_COUNT))}
    assert list_eligible_items(run) == all_items - {"7"}
    update(run, withdraw=["new", "9"], restore=["7"])
    assert "version 0" in run_command("update", "--run", run, "--rollback")
    assert list_eligible_items(run) == all_items - {"new", "9"}
    add_items(run, withdraw=["11"])
    assert update(run, items={"id": ["new"]})["version"] == 2
    assert list_eligible_items(run) == all_items - {"new", "9", "11"}


def test_rollback_forgets_events_and_stops_at_trained_model(run, run_failing_command):
    assert rollback(run) == 0
    assert len(load_event_log(Recommender(run).directory).events) == len(FIRST_EVENTS)
    assert "no earlier" in run_failing_command("update", "--run", run, "--rollback")


def test_run_stores_limited_versions(run, monkeypatch):
    monkeypatch.setattr(versions, "MAX_STORED_VERSIONS", 2)
    for title in "AB":
        retitle_item(run, title)
    assert sorted(path.name for path in (run / "versions").iterdir()) == ["2", "3"]
    assert rollback(run) == 2
    assert Recommender(run).titles["0"] == "A"
    with pytest.raises(SodaError, match="deleted"):
        rollback(run)


def test_run_serves_complete_version_after_every_write(run, monkeypatch, tmp_path):
    """A kill leaves the files as they are between two renames."""
    snapshots, replace = [], type(run).replace

    def copy_and_replace(source, destination):
        snapshots.append(shutil.copytree(run, tmp_path / f"snapshot-{len(snapshots)}"))
        return replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(type(run), "replace", copy_and_replace)
        retitle_item(run, "A")
    assert len(snapshots) > 8
    assert {get_version(snapshot) for snapshot in snapshots} == {1}
    assert Recommender(run).titles["0"] == "A"
    for snapshot in snapshots[len(snapshots) // 2], snapshots[-1]:
        retitle_item(snapshot, "B")
        assert sorted(path.name for path in (snapshot / "versions").iterdir()) == ["1", "2"]
        assert Recommender(snapshot).titles["0"] == "B"


def test_update_and_rollback_work_in_bucket(run, monkeypatch, tmp_path):
    monkeypatch.setattr(versions, "MAX_STORED_VERSIONS", 2)
    for title in "AB":
        monkeypatch.setenv("SODA_JAX_CACHE", str(tmp_path / title))
        retitle_item(f"file://{run}", title)
    assert not (run / "versions/1/run.json").exists()
    assert Recommender(run).titles["0"] == "B"
    assert rollback(f"file://{run}") == get_version(run) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Give --interactions"),
        (("--withdraw", "unknown"), "'unknown'"),
        (("--interactions", "missing.csv"), "missing.csv"),
        (("--rollback", "--withdraw", "1"), "--rollback"),
    ],
)
def test_update_rejects_invalid_input(run, run_failing_command, flags, message):
    assert message in run_failing_command("update", "--run", run, *flags)
    assert get_version(run) == 1


def test_update_rejects_log_with_other_item_ids(run):
    events = {"user": ["u0"] * 20, "item": [f"sku-{x}" for x in range(20)], "time": [START] * 20}
    with pytest.raises(SodaError, match="none of the 20 items"):
        update(run, events)


def test_update_rejects_concurrent_writer(run):
    with lock_run_directory(run), pytest.raises(SodaError, match="Another process"):
        retitle_item(run, "A")


def test_update_imports_nothing_that_config_names(run):
    (run / "config.gin").write_text(f"import missing_module\n{(run / 'config.gin').read_text()}")
    assert retitle_item(run, "A")["version"] == 2


def test_select_new_targets_takes_new_events_of_baskets():
    columns = {"time": np.array([1, 2, 2, 3, 1, 1, 2])}
    lengths, offsets = np.array([4, 1, 2]), np.zeros((3, 2), int)
    dataset = Dataset(
        *[list("abcdefg")] * 3,
        list("uvw"),
        lengths,
        np.arange(7),
        None,
        None,
        offsets,
        event_columns=columns,
    )
    held_out = select_new_targets(dataset, np.array([0, 0, 1, 1, 1, 0, 0], bool))
    assert held_out.histories.to_lists() == [[0], [0, 1, 2]]
    assert held_out.targets.to_lists() == [[2], [3]]


@pytest.mark.parametrize(
    ("ndcg", "item_count", "event_count", "expected"),
    [(0.13, 9, 6, ""), (0.11, 9, 6, "fallen"), (0.2, 7, 6, "40%"), (0.2, 9, 4, "2.5 times")],
)
def test_find_drift_names_reason(ndcg, item_count, event_count, expected):
    dataset = Dataset([], [], [], ["u"], np.array([10]), np.array([0] * 8 + [7, 8]))
    score = {"ndcg@10": ndcg, "ndcg@10_margin": 0.02}
    counts = {"items": item_count, "interactions": event_count}
    reasons = find_drift(score, [0.2], dataset, np.arange(10) >= 5, counts)
    assert [expected in reason for reason in reasons] == [True] * bool(expected)


def test_limit_siblings_overflows_to_nearest_prefix():
    ids, vectors = (
        np.array([[0, 0], [1, 0], [2, 0]]),
        np.array([[1, 0], [-1, 0], [1, 1], *[[1, 0]] * 40]),
    )
    codes = limit_siblings(ids, np.zeros((40, 1), int), vectors.astype(np.float32))
    assert codes[:, 0].tolist() == [0] * 31 + [2] * 9


@pytest.mark.parametrize(
    "name",
    [
        "format_8/default",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                *("format_1/run", "format_2/sasrec", "format_2/etegrec", "format_3/default"),
                *("format_4/default", "format_5/default", "format_6/default"),
                "format_7/default",
            )
        ),
    ],
)
def test_update_continues_released_run(name, tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    monkeypatch.chdir((FIXTURES / name).parent)  # The fixtures record their data as `data`.
    dataset, known_ids = Dataset.load("data"), Recommender(run).item_ids
    ids = None if "sasrec" in name else semantic_ids(run)
    events = {"user": ["new user"] * 3, "item": [known_ids[0], known_ids[-1], "newest"]}
    events |= {"timestamp": START + DAY * np.arange(1000, 1003), "event": ["view"] * 3}
    events |= {"rating": [5] * 3} if "rating" in dataset.event_columns else {}
    vectors = None if dataset.vectors is None else dataset.vectors[:1]
    update(run, events, {"id": ["newest"]}, vectors, soda_jax.Columns(user="user"))
    recommender = Recommender(run)
    assert recommender.item_ids == [*known_ids, "newest"]
    assert recommender.recommend([known_ids[:1]], allow=["newest"])[0].items == ["newest"]
    assert ids is None or semantic_ids(run)[: len(ids)].equals(ids)
