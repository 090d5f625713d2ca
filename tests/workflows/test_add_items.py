"""Tests of adding, withdrawing and restoring items."""

import dataclasses
import json
import shutil

import builders
import numpy as np
import pyarrow as pa
import pytest
from scipy import special, stats

from soda_jax import Recommender, SodaError, add_items, evaluate, semantic_ids
from soda_jax.data.dataset import Dataset
from soda_jax.embeddings.neighbors import Neighbors, find_nearest_neighbors
from soda_jax.io.arrays import load_arrays, save_arrays
from soda_jax.runs.changes import load_changes
from soda_jax.runs.directory import RunDirectory
from soda_jax.tokenization.semantic_ids import allocate_free_ids

DATASET = builders.create_small_shop()
HISTORIES = [[DATASET.item_ids[index] for index in row] for row in DATASET.log[:4].to_lists()]
SAMPLED_ITEMS = DATASET.item_ids[::45]
NEW_ITEM = pa.table({"id": ["new"]})


def add_duplicates(run, items):
    """Add a new item with the vector of every item in `items`, and return the new ids."""
    duplicates = [f"duplicate of {item}" for item in items]
    vectors = DATASET.vectors[[DATASET.item_ids.index(item) for item in items]]
    add_items(run, pa.table({"id": duplicates, "title": duplicates}), vectors)
    return duplicates


def get_ids_by_item(run):
    return dict(zip(*semantic_ids(run).to_pydict().values(), strict=True))


@pytest.fixture
def run(default_run, tmp_path):
    return shutil.copytree(default_run, tmp_path / "run")


@pytest.fixture(scope="module")
def original_recommender(default_run):
    return Recommender(default_run)


@pytest.fixture(scope="module")
def top_items(original_recommender):
    return original_recommender.recommend(HISTORIES[:1])[0].items


@pytest.fixture(scope="module")
def extended_run(default_run, top_items, tmp_path_factory):
    """Return a recommender and its added ids, of which the first duplicates `top_items[0]`."""
    run = shutil.copytree(default_run, tmp_path_factory.mktemp("extended") / "run")
    duplicates = add_duplicates(run, top_items[:1])
    duplicates += add_duplicates(run, sorted(set(SAMPLED_ITEMS) - {top_items[0]}))
    return Recommender(run), duplicates


@pytest.fixture
def withdrawn_items(run_command, run, top_items):
    """Withdraw nine trained items and an added one from `run`."""
    items = [*top_items[1:], *add_duplicates(run, top_items[:1])]
    output = run_command("add-items", "--run", run, "--withdraw", ",".join(items), "--json")
    assert json.loads(output) == {"added": 0, "known": 0, "withdrawn": 10, "restored": 0}
    return items


def test_add_items_preserves_existing_semantic_ids(run):
    for items in (["P001"], SAMPLED_ITEMS):
        expected = semantic_ids(run)
        add_duplicates(run, items)
        assert semantic_ids(run)[: len(expected)] == expected


def test_add_items_assigns_distinct_semantic_ids(extended_run):
    recommender, duplicates = extended_run
    distinct_ids = set(map(tuple, get_ids_by_item(recommender.run).values()))
    assert len(distinct_ids) == len(DATASET.item_ids) + len(duplicates)


def test_duplicate_item_shares_first_code_of_original(trained_run, tmp_path):
    # This run does not smooth, so equal vectors encode equally. Collisions may shift later codes.
    run = shutil.copytree(trained_run, tmp_path / "run")
    duplicates = add_duplicates(run, SAMPLED_ITEMS)
    ids = get_ids_by_item(run)
    expected = [ids[item][0] for item in SAMPLED_ITEMS]
    assert len(set(expected)) > 1
    assert [ids[item][0] for item in duplicates] == expected


def test_duplicate_item_usually_shares_first_code_despite_smoothing(run):
    duplicates = add_duplicates(run, DATASET.item_ids[::9])
    ids = get_ids_by_item(run)
    expected, actual = (
        np.array([ids[item][0] for item in items]) for items in (DATASET.item_ids[::9], duplicates)
    )
    chance_agreement = np.mean(actual[:, None] == expected)
    assert np.mean(actual == expected) > 0.5 > 3 * chance_agreement


def test_recommend_includes_duplicate_of_top_item(extended_run):
    recommender, (duplicate, *_) = extended_run
    assert duplicate in recommender.recommend(HISTORIES)[0].items
    assert recommender.titles[duplicate] == duplicate


def test_generator_alone_recommends_duplicate_of_its_top_item(run):
    RunDirectory(run).update_manifest(scorers={}, mixers=[])
    (before,) = Recommender(run).recommend(HISTORIES[:1])
    # Too many under one prefix, of which the last get no score from the generator.
    other_items = [item for item in SAMPLED_ITEMS if item not in before.items]
    duplicate, *_ = add_duplicates(run, [before.items[0], *other_items])
    vectors = DATASET.vectors[[DATASET.item_ids.index(other_items[0])] * 60]
    add_items(run, {"id": [f"copy {index}" for index in range(60)]}, vectors)
    (after,) = Recommender(run).recommend(HISTORIES[:1], 30)
    assert after.scores[after.items.index(duplicate)] > before.scores[0] - 3


def test_recommend_preserves_order_of_trained_items(extended_run, original_recommender):
    recommender, duplicates = extended_run
    expected_results = original_recommender.recommend(HISTORIES)
    for result, expected in zip(recommender.recommend(HISTORIES), expected_results, strict=True):
        trained_items = [item for item in result.items if item not in duplicates]
        assert trained_items == expected.items[: len(trained_items)]
        assert len(trained_items) >= 7
        assert result.scores == sorted(result.scores, reverse=True)


@pytest.mark.parametrize("history", [["P002"], []])
def test_recommend_applies_allow_list_to_added_items(extended_run, history):
    recommender, duplicates = extended_run
    (result,) = recommender.recommend([history], allow=duplicates[1:4])
    assert sorted(result.items) == duplicates[1:4]


def test_recommend_excludes_seen_and_blocked_added_items(extended_run):
    recommender, (_, seen, eligible, blocked, *_) = extended_run
    allowed = [seen, eligible, blocked, "P000"]
    (result,) = recommender.recommend([[seen]], exclude_seen=True, allow=allowed, block=[blocked])
    assert sorted(result.items) == ["P000", eligible]


def test_recommend_can_repeat_seen_added_item(run):
    duplicates = add_duplicates(run, ["P001", "P400", "P800"])
    (result,) = Recommender(run).recommend([duplicates[:1]], exclude_seen=False, k=20)
    assert duplicates[0] in result.items


def test_sampling_excludes_seen_added_items(extended_run):
    recommender, duplicates = extended_run
    (result,) = recommender.recommend([duplicates], exclude_seen=True, temperature=1.0)
    assert len(set(result.items) - set(duplicates)) == 10


def test_sampling_follows_one_softmax_over_trained_and_added_items(extended_run, top_items):
    recommender, duplicates = extended_run
    allowed, temperature, draw_count = [*top_items[:5], duplicates[0]], 2.0, 1000
    (ranking,) = recommender.recommend(HISTORIES[:1], allow=allowed)
    draws = recommender.recommend(
        HISTORIES[:1] * draw_count, 1, temperature=temperature, allow=allowed
    )
    counts = [sum(draw.items == [item] for draw in draws) for item in ranking.items]
    expected = draw_count * special.softmax(np.array(ranking.scores) / temperature)
    assert sorted(ranking.items) == sorted(allowed)
    assert stats.chisquare(counts, expected).pvalue > 1e-3


def test_sampling_perturbs_trained_items_once(extended_run, original_recommender):
    # Search truncates its candidates to the beam by perturbed score. Merging the added items under
    # new noise would bias the draw, and reorder the trained items.
    recommender, duplicates = extended_run
    results, expected_results = (
        source.recommend(HISTORIES, temperature=2.0, seed=7)
        for source in (recommender, original_recommender)
    )
    for result, expected in zip(results, expected_results, strict=True):
        trained_items = [item for item in result.items if item not in duplicates]
        assert len(trained_items) >= 5
        assert trained_items == expected.items[: len(trained_items)]


def test_recommend_excludes_withdrawn_items(run, withdrawn_items, top_items):
    add_duplicates(run, top_items[:1])  # Listing a withdrawn item again must not restore it.
    recommender = Recommender(run)
    for result in recommender.recommend([HISTORIES[0], withdrawn_items[:2], []], k=20):
        assert len(set(result.items) - set(withdrawn_items)) == 20
    results = recommender.recommend([["P001"], []], allow=withdrawn_items)
    assert results == [([], [], False), ([], [], True)]


@pytest.mark.usefixtures("withdrawn_items")
def test_evaluate_ignores_catalogue_changes(run, original_recommender):
    assert evaluate(Recommender(run), "valid") == evaluate(original_recommender, "valid")


@pytest.mark.usefixtures("withdrawn_items")
def test_add_items_restores_withdrawn_items(run_command, run, top_items):
    run_command("add-items", "--run", run, "--restore", ",".join(top_items))
    assert Recommender(run).recommend(HISTORIES[:1])[0].items == top_items


@pytest.mark.usefixtures("withdrawn_items")
def test_recommender_rejects_missing_changes_file(run):
    (run / "changes.safetensors").unlink()
    with pytest.raises(SodaError, match="missing or corrupt"):
        Recommender(run)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "Give `items`"),
        ({"items": pa.table({"id": ["a"], "title": ["b"]})}, "`vectors`"),
        ({"items": NEW_ITEM, "vectors": np.ones((1, 3))}, "same space"),
        ({"items": NEW_ITEM, "vectors": DATASET.vectors[:1], "withdraw": ["b"]}, "'b'"),
        ({"withdraw": DATASET.item_ids}, "every item"),
        ({"withdraw": ["P001"], "restore": ["P001"]}, "both"),
    ],
)
def test_add_items_rejects_invalid_arguments_without_writing(run, arguments, expected):
    with pytest.raises(SodaError, match=expected):
        add_items(run, **arguments)
    assert not (run / "changes.safetensors").exists()


def test_add_items_supports_format_1_run(tmp_path):
    directory = shutil.copytree(builders.FIXTURES / "format_1", tmp_path / "format_1")
    run, data = directory / "run", directory / "data"
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"data": str(data)}))
    add_items(run, NEW_ITEM, np.load(data / "vectors.npy")[:1])
    recommender = Recommender(run)
    assert recommender.recommend([recommender.item_ids[:1]], allow=["new"])[0].items == ["new"]
    assert recommender.recommend([[]])[0].popular


def test_add_items_rejects_format_2_run_without_content(tmp_path):
    directory = shutil.copytree(builders.FIXTURES / "format_2", tmp_path / "format_2")
    with pytest.raises(SodaError, match="only by their events"):
        add_items(directory / "sasrec", NEW_ITEM, DATASET.vectors[:1])


def test_find_nearest_neighbors_matches_full_sort(monkeypatch):
    monkeypatch.setattr("soda_jax.io.blocks._VALUES_PER_BLOCK", 60)
    table = np.random.default_rng(0).normal(size=(300, 6))
    unit_vectors = table / np.linalg.norm(table, axis=1, keepdims=True)
    neighbors = find_nearest_neighbors(
        table, table, Neighbors.create_empty(300, 12), excluded_items=np.arange(300)
    )
    expected = np.argsort(-unit_vectors @ unit_vectors.T)[:, 1:13]
    np.testing.assert_array_equal(neighbors.items, expected)


@pytest.mark.parametrize(("id_length", "codebook_size"), [(3, 4), (9, 256)], ids=["full", "2^72"])
def test_allocate_free_ids_returns_distinct_ids(id_length, codebook_size):
    rng = np.random.default_rng(0)
    used_ids = np.unique(rng.integers(codebook_size, size=(40, id_length)), axis=0)
    preferred_ids = used_ids[[-1] * (64 - len(used_ids))]
    ids = np.vstack([used_ids, allocate_free_ids(used_ids, preferred_ids, codebook_size)])
    assert len(np.unique(ids, axis=0)) == 64
    assert 0 <= ids.min() <= ids.max() < codebook_size


@pytest.fixture
def refitted_run(tmp_path):
    return shutil.copytree(builders.FIXTURES / "format_7/default", tmp_path / "run")


def list_available_items(run):
    """Return those of the run's own model, and those of its refit. This searches nothing."""
    recommenders = Recommender(run, refit=False), Recommender(run / "refit"), Recommender(run)
    first, *others = (set(x.recommend([[]], 1000)[0].items) for x in recommenders)
    assert others == [first, first]
    return first


@pytest.mark.parametrize(("withdrawing", "restoring"), [(".", "refit"), ("refit", ".")])
def test_withdrawal_applies_to_run_and_refit(refitted_run, withdrawing, restoring):
    items = list_available_items(refitted_run)
    withdrawn = [min(items), "new"]
    add_items(refitted_run / withdrawing, withdraw=withdrawn)
    assert items - list_available_items(refitted_run) == set(withdrawn)
    add_items(refitted_run / restoring, restore=withdrawn)
    assert list_available_items(refitted_run) == items


def test_format_7_changes_of_refit_apply_to_run_and_can_be_restored(refitted_run):
    items, refit = list_available_items(refitted_run), RunDirectory(refitted_run / "refit")
    item_ids = Recommender(refitted_run).item_ids
    arrays = load_arrays(refitted_run / "changes.safetensors")
    withdrawn = min(items)
    arrays["withdrawn"] = np.array([item_ids.index(withdrawn)], np.int32)
    arrays["names"] = np.frombuffer(json.dumps([["refit item"], ["Title"]]).encode(), np.uint8)
    save_arrays(refit.path / "changes.safetensors", arrays)
    refit.update_manifest(changed=True)
    assert list_available_items(refitted_run) == {*items, "refit item"} - {withdrawn}
    add_items(refitted_run, restore=[withdrawn])
    assert list_available_items(refitted_run) == {*items, "refit item"}


def test_refresh_withdrawals_changes_only_its_result(run, top_items):
    recommender = Recommender(run)
    assert recommender.refresh_withdrawals() is recommender
    add_items(run, withdraw=[top_items[0], *add_duplicates(run, top_items[:1])])
    assert top_items[0] not in recommender.refresh_withdrawals().recommend(HISTORIES)[0].items
    assert recommender.recommend(HISTORIES[:1])[0].items == top_items


def test_add_items_reads_attribute_columns_of_run(run):
    stock = {"stock": ["0"] * len(DATASET.item_ids)}
    dataclasses.replace(Dataset.load(run / "log"), attributes=stock).save(run / "log")
    add_items(run, {"id": ["a", "b"], "Stock": [3, 0]}, DATASET.vectors[:2])
    add_items(run, {"id": ["c"], "price": ["$4"]}, DATASET.vectors[:1])
    assert load_changes(RunDirectory(run)).attributes == {
        "Stock": ["3", "0", ""],
        "price": ["", "", "$4"],
    }
    assert Recommender(run).recommend([[]], filter=["stock>0"])[0].items == ["a"]
