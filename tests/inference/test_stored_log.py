"""Tests of recommending for the users of a run's log, and for runs that have none."""

import shutil

import numpy as np
import pytest
from builders import FIXTURES

from soda_jax import Options, Recommender, SodaError
from soda_jax.data.dataset import Dataset

DATASET = Dataset.load(FIXTURES / "format_6/data")


@pytest.fixture(scope="module")
def recommender():
    """A run with times, types, ratings and negative feedback."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(FIXTURES / "format_6")  # The fixture records its data as `data`.
        recommender = Recommender("default")
        recommender.preload()
    return recommender


@pytest.fixture(scope="module")
def user_index():
    """Of the first user with negative feedback."""
    return int(DATASET.log.flatten_events()[0][~DATASET.event_columns["is_target"]][0])


def test_get_history_returns_stored_events(recommender, user_index):
    history, expected = (
        recommender.get_history(DATASET.user_ids[user_index]),
        DATASET.log[[user_index]],
    )
    assert history.items == [DATASET.item_ids[int(item)] for item in expected.items()]
    np.testing.assert_array_equal(history.times, expected.get_column("time").astype("M8[us]"))
    np.testing.assert_array_equal(np.array(history.ratings, float), expected.get_column("rating"))
    assert history.is_target == expected.get_column("is_target").tolist()
    assert history.event_types == [DATASET.event_types[x] for x in expected.get_column("type")]


def test_recommend_users_searches_same_events_as_stream(recommender, user_index, monkeypatch):
    searches, search = [], recommender.searcher.search_with_details

    def record_search(histories, *arguments, **keywords):
        searches.append(vars(histories.compact()))
        return search(histories, *arguments, **keywords)

    monkeypatch.setattr(recommender.searcher, "search_with_details", record_search)
    user = DATASET.user_ids[user_index]
    results = list(recommender.recommend_users([user]))
    search_count = len(searches)
    assert results == [(user, *recommender.stream([(user, recommender.get_history(user))]))]
    assert searches[0]["columns"].keys() == {"time", "type", "rating", "is_target"}
    np.testing.assert_equal(searches[:search_count], searches[search_count:])


def test_get_history_rejects_unknown_user(recommender):
    with pytest.raises(SodaError, match="no user 'nobody'"):
        recommender.get_history("nobody")


def test_recommend_users_gives_unknown_user_popular_items_if_skipping(recommender):
    results = recommender.recommend_users(["nobody"], Options(skip_unknown=True))
    assert list(results) == [("nobody", *recommender.recommend([[]]))]


def test_preload_tolerates_missing_log_which_requests_then_report():
    recommender = Recommender(FIXTURES / "format_6/default")
    recommender.preload()
    with pytest.raises(SodaError, match="no copy of its events"):
        recommender.recommend([[]], filter=["price<1"])


@pytest.mark.parametrize(
    ("name", "refit", "has_data"),
    [
        ("format_1/run", False, True),
        ("format_3/default", False, False),
        ("format_3/default", True, False),
    ],
)
def test_empty_history_gets_most_frequent_items_of_early_format(name, refit, has_data, monkeypatch):
    dataset = Dataset.load((FIXTURES / name).parent / "data")
    if has_data:
        monkeypatch.chdir((FIXTURES / name).parent)
    counts = np.bincount((dataset.log if refit else dataset.training).items())
    expected = [dataset.item_ids[int(item)] for item in np.argsort(-counts, kind="stable")[:10]]
    (result,) = Recommender(FIXTURES / name, refit=refit).recommend([[]])
    assert (result.items, result.popular) == (expected, True)


def test_empty_history_gets_most_recommended_items_without_counts_or_data(tmp_path):
    recommender = Recommender(shutil.copytree(FIXTURES / "format_2/sasrec", tmp_path / "run"))
    (result,) = recommender.recommend([[]])
    totals = dict.fromkeys(recommender.item_ids, 0.0)
    histories = [[item] for item in recommender.item_ids]
    for items, scores, _ in recommender.recommend(histories, recommender.beam, False):
        for item, score in zip(items, scores, strict=True):
            totals[item] += np.exp(score)
    expected = sorted(totals, key=totals.get, reverse=True)[:20]
    assert result.popular
    assert len(set(result.items) & set(expected)) >= 8
