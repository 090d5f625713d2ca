"""Exported functions against `Recommender.recommend`."""

import dataclasses
import json
import re
import shutil
import zlib
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import FIXTURES, TINY_GIN, get_exit_status, load_tiny_default
from processes import start_process, wait_for_exit

from soda_jax import History, Recommender, SodaError, add_items, train, update
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.retrieval.rescoring import Rescorer
from soda_jax.retrieval.scorers import Scorer
from soda_jax.runs.directory import RunDirectory
from soda_jax.workflows.export import export

MANUAL = Path(__file__).parents[2] / "docs/exporting.md"
LOADER, TIMED_EXAMPLE = re.findall("```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
# A module that is None in `sys.modules` cannot be imported.
ISOLATION = """import os, sys
sys.modules |= dict.fromkeys(["soda_jax", "flax", "safetensors", "pyarrow", "jaxtyping", "optax"])
os.chdir(sys.argv[1])
"""
TIMED_RUN, DAY = FIXTURES / "format_6/default", np.timedelta64(1, "D")
SMALL_T5 = "T5Config.width=16", "T5Config.mlp_dim=32", "T5Config.head_dim=8"
SMALL_CODES = "VectorConfig.dim=12", "ProductQuantizerConfig.codebook_size=16"
RECIPES = {
    "user_tokens": (["tiger.gin", TINY_GIN], ["GeneratorConfig.user_buckets=7"]),
    "id_sets": (["id_sets.gin"], [*SMALL_T5, *SMALL_CODES, "ProductQuantizerConfig.levels=2"]),
    "rpg": (
        ["rpg.gin"],
        [*SMALL_CODES, "ProductQuantizerConfig.groups=6", "ParallelConfig.width=16"],
    ),
    "gru4rec": (["gru4rec.gin"], []),
    "bert4rec": (["bert4rec.gin"], []),
}


@dataclasses.dataclass(frozen=True)
class LatestRating(Scorer):
    priors: ClassVar = {"rating": 1.0}

    def features(self, tables, query, items):
        return {"rating": jnp.nan_to_num(query.columns["rating"][:, :1]) * (items % 3)}


@dataclasses.dataclass(frozen=True)
class SlotCount(Scorer):
    priors: ClassVar = {"count": 0.0}

    def features(self, tables, query, items):
        return {"count": jnp.full(items.shape, 1.0 * len(query.history.T))}


def run_isolated(directory, source):
    with start_process(directory, script=ISOLATION + LOADER + source) as process:
        return wait_for_exit(process)[0]


def generate_histories(recommender, max_length):
    """Return an empty history, random ones, and some that exhaust subtrees of the trie."""
    rng, item_ids = np.random.default_rng(0), list(recommender.item_ids)
    lengths = 0, 1, 2, 3, 7, 30, max_length
    histories = [rng.choice(item_ids, length).tolist() for length in lengths]
    results = recommender.recommend(histories[1:], exclude_seen=False)
    return histories + [
        [*x.items, *history][-max_length:]
        for x, history in zip(results, histories[1:], strict=True)
    ]


def pad_rows(rows, fill_value, dtype):
    slot_count = max(map(len, rows))
    return np.array([[*row, *[fill_value] * (slot_count - len(row))] for row in rows], dtype)


def call_export(directory, histories, users=()):
    """Return the items and the scores for each `History`."""
    manifest = json.loads((directory / "export.json").read_text())
    item_ids = json.loads((directory / "item_ids.json").read_text())
    times = pad_rows([x.times or [None] * len(x.items) for x in histories], None, "datetime64[us]")
    inputs = {
        "items": pad_rows([list(map(item_ids.index, x.items)) for x in histories], -1, np.int32),
        "times": times[..., None].view(np.int32),
        "time": np.array([[x.time] for x in histories], "datetime64[us]").view(np.int32),
        "user": np.array([zlib.crc32(user.encode()) for user in users], np.uint32),
        "is_target": np.ones(times.shape, bool),
        "event_types": np.full(times.shape, -1, np.int32),
        "ratings": pad_rows([x.ratings or [0] * len(x.items) for x in histories], 0, np.float32),
    }
    search = jax.export.deserialize(bytearray((directory / "search.jaxexport").read_bytes()))
    tables = dict(np.load(directory / "tables.npz"))
    items, scores = search.call(tables, **{name: inputs[name] for name in manifest["inputs"]})
    return [[item_ids[x] for x in row if x >= 0] for row in items.tolist()], np.asarray(scores)


def assert_matches_recommend(recommender, directory, histories, **options):
    histories = [x if isinstance(x, History) else History(x) for x in histories]
    users = [f"user {index}" for index in range(len(histories))]
    items, scores = call_export(directory, histories, users)
    expected = recommender.recommend(histories, users=users, **options)
    assert items == [result.items for result in expected]
    for row, result in zip(scores, expected, strict=True):
        assert row[: len(result.scores)] == pytest.approx(result.scores, abs=1e-4)
        assert np.isneginf(row[len(result.scores) :]).all()


def export_with_scorer(scorer, out, monkeypatch):
    """Replace the scorers of the timed run, which saves training one."""
    rescorer = Rescorer.from_priors((scorer,), {})
    monkeypatch.setattr("soda_jax.inference.recommender.load_rescorer", lambda _: rescorer)
    return export(TIMED_RUN, out)


def test_manual_loader_matches_recommend_without_the_package(default_run, tmp_path):
    run = shutil.copytree(default_run, tmp_path / "run")
    add_items(run, withdraw=[f"P{index:03}" for index in range(0, 900, 3)])
    out = tmp_path / "exports/shop"
    assert get_exit_status("export", "--run", run, "--out", out, "--k=7", "--exclude_seen") == 0
    assert sorted(path.name for path in out.iterdir()) == sorted(
        re.findall(r"^\| `(\w+\.\w+)`", MANUAL.read_text(), re.MULTILINE)
    )
    recommender = Recommender(run)
    histories = generate_histories(recommender, 64)
    expected = [result.items for result in recommender.recommend(histories, 7, True)]
    assert run_isolated(tmp_path, f"print(recommend({histories}))") == f"{expected}\n"


def test_export_rejects_added_items(run_failing_command, tmp_path):
    run, out = FIXTURES / "format_7/default", tmp_path / "out"
    error = run_failing_command("export", "--run", run, "--out", out)
    assert re.search("1 added item.*soda-jax update", error)
    assert list(tmp_path.iterdir()) == []


def test_export_keeps_existing_files(tmp_path):
    (tmp_path / "export.json").write_text("mine")
    with pytest.raises(SodaError, match="exists already; choose another `out`"):
        export(TIMED_RUN, tmp_path)
    assert (tmp_path / "export.json").read_text() == "mine"


def test_export_rejects_k_below_1(tmp_path):
    with pytest.raises(SodaError, match="`k` is 0"):
        export(TIMED_RUN, tmp_path / "out", k=0)


@pytest.mark.slow
def test_export_matches_recommend_with_times_and_long_histories(tmp_path):
    out, recommender, rng = (
        tmp_path / "exports/shop",
        Recommender(TIMED_RUN),
        np.random.default_rng(0),
    )
    assert export(TIMED_RUN, out)["inputs"] == ["items", "time", "times"]
    end_time = np.datetime64(recommender.directory.read_manifest().end_time, "us")
    histories = generate_histories(recommender, 1300)
    for index, items in enumerate(histories[:]):
        times = list(end_time + rng.integers(-20, 2, len(items)) * DAY)
        histories.append(History(items, times, end_time + 9 * DAY if index % 2 else None))
    assert_matches_recommend(recommender, out, histories)


@pytest.mark.slow
def test_manual_example_with_times_matches_recommend(tmp_path):
    export(TIMED_RUN, tmp_path / "exports/shop")
    recommender = Recommender(TIMED_RUN)
    first, second = list(recommender.item_ids)[:2]
    (expected,) = recommender.recommend(
        [History([first, second], ["2024-01-05", "2024-01-20T09:30"])]
    )
    source = TIMED_EXAMPLE.replace("P000", first).replace("P016", second)
    assert run_isolated(tmp_path, source) == f"{[expected.items]}\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_export_matches_recommend_for_each_backbone(name, shop_data, tmp_path):
    gin_files, overrides = RECIPES[name]
    run, out = tmp_path / "run", tmp_path / "out"
    train(shop_data, run, resolve_recipe(gin_files, [*overrides, "EPOCHS=1"]), refit=False)
    add_items(run, withdraw=[f"P{index:03}" for index in range(0, 900, 3)])
    inputs = export(run, out, exclude_seen=True)["inputs"]
    assert inputs == (["items", "user"] if name == "user_tokens" else ["items"])
    recommender = Recommender(run)
    histories = generate_histories(recommender, 100)
    assert_matches_recommend(recommender, out, histories, exclude_seen=True)


@pytest.mark.slow
def test_export_includes_added_items_after_an_update(tmp_path):
    run, out = shutil.copytree(FIXTURES / "format_7/default", tmp_path / "run"), tmp_path / "out"
    RunDirectory(run).update_manifest(data=str(FIXTURES / "format_7/data"))
    added_id = Recommender(run).item_ids[-1]
    update(run, items={"id": [added_id]})
    assert export(run, out)["model_version"] == 1
    recommender = Recommender(run)
    assert_matches_recommend(recommender, out, [[added_id], *generate_histories(recommender, 50)])


@pytest.mark.slow
def test_export_pads_a_k_above_the_eligible_items(tmp_path):
    run, out = FIXTURES / "format_2/sasrec", tmp_path / "out"
    recommender = Recommender(run)
    assert export(run, out, 10**6, True)["k"] == len(recommender.item_ids)
    histories = [list(recommender.item_ids)[count:] for count in (0, 3, 50)]
    assert_matches_recommend(recommender, out, histories, k=10**6, exclude_seen=True)


@pytest.mark.slow
def test_exported_function_marks_an_index_beyond_the_catalogue(tmp_path):
    export(FIXTURES / "format_2/sasrec", tmp_path)
    item_ids = json.loads((tmp_path / "item_ids.json").read_text())
    (tmp_path / "item_ids.json").write_text(json.dumps([*item_ids, "unknown"]))
    items, scores = call_export(tmp_path, [History(["unknown"]), History(item_ids[-1:])])
    assert list(map(len, items)) == [0, 10]
    assert np.isnan(scores).tolist() == [[True] * 10, [False] * 10]


@pytest.mark.slow
def test_export_restores_bfloat16_tables(shop_data, tmp_path):
    recipe = load_tiny_default(EPOCHS=1)
    generator = dataclasses.replace(recipe.generator, precision="bfloat16")
    train(
        shop_data, tmp_path / "run", dataclasses.replace(recipe, generator=generator), refit=False
    )
    assert export(tmp_path / "run", tmp_path / "out")["precision"] == "bfloat16"
    assert np.load(tmp_path / "out/tables.npz")["rescorer.tables.ItemHead.keys"].dtype == np.uint16
    (expected,) = Recommender(tmp_path / "run").recommend([["P001", "P016"]])
    _, scores = call_export(tmp_path / "out", [History(["P001", "P016"])])
    assert scores[0] == pytest.approx(expected.scores, abs=0.02)


@pytest.mark.slow
def test_export_takes_the_feedback_that_a_scorer_reads(tmp_path, monkeypatch):
    inputs = export_with_scorer(LatestRating(), tmp_path, monkeypatch)["inputs"]
    assert inputs == ["event_types", "is_target", "items", "ratings", "time", "times"]
    recommender = Recommender(TIMED_RUN)
    histories = [History(list(recommender.item_ids)[:2], ratings=[1, x]) for x in (-2, 3)]
    assert_matches_recommend(recommender, tmp_path, histories)


@pytest.mark.slow
def test_export_rejects_a_scorer_that_needs_a_static_history_length(tmp_path, monkeypatch):
    with pytest.raises(SodaError, match=r"any history length.*query\.history"):
        export_with_scorer(SlotCount(), tmp_path, monkeypatch)
