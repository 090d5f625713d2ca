"""Tests of ranking and sampling added items together with trained ones, under restrictions."""

import shutil

import builders
import numpy as np
import pytest
from scipy import special, stats

from soda_jax import Recommender, add_items
from soda_jax.runs.changes import load_changes

DATASET = builders.create_small_shop()
HISTORY = ["P001"]


@pytest.fixture(scope="module")
def top_items(default_run):
    return Recommender(default_run).recommend([HISTORY])[0].items


@pytest.fixture(scope="module")
def extended_run(default_run, top_items, tmp_path_factory):
    """With `new`, which has the vector of the top item, and `other`. Both are novelties."""
    run = shutil.copytree(default_run, tmp_path_factory.mktemp("extended") / "run")
    vectors = DATASET.vectors[[DATASET.item_ids.index(top_items[0]), -1]]
    add_items(run, {"id": ["new", "other"], "category": ["Novelty"] * 2}, vectors)
    return run


@pytest.fixture(scope="module")
def recommender(extended_run):
    return Recommender(extended_run)


def get_scores(recommender, **options):
    ((items, scores, _),) = recommender.recommend([HISTORY], **options)
    return dict(zip(items, scores, strict=True))


@pytest.mark.slow
def test_allow_list_keeps_first_and_last_item_of_format_4_fixture_in_order():
    recommender = Recommender(builders.FIXTURES / "format_4/default")
    first, *_, last = get_scores(recommender, k=len(recommender.item_ids))
    assert first == "new"
    assert list(get_scores(recommender, allow=[last, first])) == [first, last]


@pytest.mark.parametrize("restriction", ["allow", "block", "withdraw"])
def test_restriction_keeps_score_of_added_item_relative_to_trained_item(
    recommender, extended_run, top_items, restriction, tmp_path
):
    expected, (_, trained, *_) = get_scores(recommender, k=20), top_items
    neighbors = [
        recommender.item_ids[x] for x in load_changes(recommender.directory).neighbors.items[0]
    ]
    removed = sorted(set(neighbors) - {trained})
    if restriction == "withdraw":
        add_items(run := shutil.copytree(extended_run, tmp_path / "run"), withdraw=removed)
        scores = get_scores(Recommender(run), k=20)
    else:
        options = {"allow": ["new", trained]} if restriction == "allow" else {"block": removed}
        scores = get_scores(recommender, k=20, **options)
    assert scores.keys().isdisjoint(removed)
    assert max(scores.values()) <= 0
    # A trained item's Decoder feature depends on whether the beam has it.
    gap, expected_gap = (x["new"] - x[trained] for x in (scores, expected))
    assert gap == pytest.approx(expected_gap, abs=0.3)


def test_filter_keeps_added_item_above_trained_items_that_it_outranks(recommender):
    scores = get_scores(recommender, filter=[f"category=Novelty|{DATASET.categories[400]}"])
    assert scores.keys() & get_scores(recommender).keys() == {"new"}
    assert next(iter(scores)) == "new"
    assert len(scores) == 10


def test_filter_returns_unseen_added_item_if_no_trained_item_matches(recommender):
    (result,) = recommender.recommend([["new"]], exclude_seen=True, filter=["category=novelty"])
    assert result.items == ["other"]


@pytest.mark.slow
def test_explain_attributes_added_item_to_its_neighbor_in_history(recommender):
    (result,) = recommender.recommend(
        [["P400", DATASET.item_ids[-1], "P200"]], allow=["other"], explain=True
    )
    ((effects, scorers),) = result.explanations
    assert (next(iter(effects)), scorers) == (DATASET.item_ids[-1], {})


@pytest.fixture(scope="module")
def beam_recommenders(trained_run, tmp_path_factory):
    """A run without scorers, before and after `new` is added."""
    run, before = (
        shutil.copytree(trained_run, tmp_path_factory.mktemp("beam") / "run"),
        Recommender(trained_run),
    )
    top_item = before.recommend([HISTORY])[0].items[0]
    add_items(run, {"id": ["new"]}, DATASET.vectors[[DATASET.item_ids.index(top_item)]])
    return before, Recommender(run)


def test_sampling_without_scorers_keeps_draws_of_trained_items(beam_recommenders):
    before, after = (x.recommend([HISTORY] * 1000, temperature=1.0) for x in beam_recommenders)
    assert any("new" in result.items for result in after)
    for expected, result in zip(before, after, strict=True):
        trained_items = [item for item in result.items if item != "new"]
        assert trained_items == expected.items[: len(trained_items)]


def test_sampling_without_scorers_draws_added_item_by_its_probability(beam_recommenders):
    before, after = beam_recommenders
    added_score = get_scores(after, allow=["new"])["new"]
    trained_scores = get_scores(before, k=len(DATASET.item_ids), exclude_seen=False).values()
    probability = special.softmax([added_score, *trained_scores])[0]
    draws = after.recommend([HISTORY] * 1000, 10, False, temperature=1.0)
    ranks = [draw.items.index("new") for draw in draws if "new" in draw.items]
    assert stats.binomtest(ranks.count(0), 1000, probability).pvalue > 1e-3
    assert stats.binomtest(len(ranks), 1000, 1 - np.power(1 - probability, 10)).pvalue > 1e-3
