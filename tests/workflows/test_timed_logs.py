"""Tests of the default recipe on a generated log with times, from its rows to recommendations."""

import numpy as np
import pyarrow as pa
import pytest
from builders import assert_same_models, load_tiny_default

from soda_jax import History, Recommender, evaluate, prepare, train
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.retrieval.data_scorers import Frequency
from soda_jax.retrieval.rescoring import fit_data_tables
from soda_jax.retrieval.scorers import ScorerFitInputs
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.metrics_log import read_best_validation
from soda_jax.workflows.scorer_stage import ScorerFitter

START, DAY, ITEM_COUNT, USER_COUNT = 1_700_000_000, 86_400, 120, 300
LATE_ITEM = str(ITEM_COUNT - 1)
CATALOGUE = {"id": [str(item) for item in range(ITEM_COUNT)]}


def generate_rows():
    """Users order two of their own items, and a minute later the successor of one of them.

    From day 75, every order also has a trending item, which changes within the test period.
    """
    rng, rows = np.random.default_rng(0), []
    for user in range(USER_COUNT):
        favourites = rng.choice(range(0, ITEM_COUNT - 2, 2), 3, replace=False)
        for day in rng.choice(100, 5, replace=False):
            basket = rng.choice(favourites, 2, replace=False)
            time, trend = START + int(day) * DAY + user, int(LATE_ITEM) - int(day < 92)
            rows += [(user, item, time) for item in [*basket, *[trend] * int(day >= 75)]]
            rows.append((user, basket[0] + 1, time + 60))
    return np.array(rows)


def train_on_rows(rows, directory, **options):
    log = pa.table(dict(zip(("user", "item", "timestamp"), rows.T, strict=True)))
    prepare(log, CATALOGUE).save(directory / "data")
    recipe = load_tiny_default(EPOCHS=6)
    train(directory / "data", directory / "run", recipe, **options)
    return directory / "run"


@pytest.fixture(scope="module")
def timed_run(tmp_path_factory):
    return train_on_rows(generate_rows(), tmp_path_factory.mktemp("timed"))


@pytest.fixture(scope="module")
def recommender(timed_run):
    return Recommender(timed_run)


def recommend_items(recommender, *histories):
    return [result.items for result in recommender.recommend(histories, k=2)]


def test_default_recipe_beats_every_baseline(recommender):
    results = evaluate(recommender)
    assert (results["protocol"], results["exclude_seen_by_default"]) == ("time", False)
    tests = [test["ndcg@10"] for test in results["paired_tests"].values()]
    assert len(tests) == 6
    assert all(test["difference"] > 0 and test["p"] < 0.05 for test in tests)


def test_evaluate_scores_validation_users_by_other_folds(timed_run, recommender):
    expected = read_best_validation(timed_run)["valid_ndcg@10"]
    assert evaluate(recommender, "valid", baselines=False)["ndcg@10"] == pytest.approx(expected)


def test_recount_has_every_event_before_its_targets_and_no_other(timed_run):
    dataset, scorers = Dataset.load(timed_run.with_name("data")), (Frequency(),)
    inputs = ScorerFitInputs(dataset.training, ITEM_COUNT, None, None)
    fitter = ScorerFitter(scorers, inputs, fit_data_tables(scorers, inputs))
    held_out = HeldOutSet.from_dataset(dataset, "valid")
    tables, rows = fitter.fit_recount(dataset, held_out)
    assert len(rows) == pytest.approx(held_out.target_count / 2, abs=1)
    _, items, times = generate_rows().T
    earlier_items = items[times * 10**6 < held_out.histories.request_times[rows].min()]
    expected = np.bincount(earlier_items, minlength=ITEM_COUNT)[list(map(int, dataset.item_ids))]
    np.testing.assert_allclose(np.expm1(tables["Frequency.all"]), expected, rtol=1e-5)
    assert expected.sum() > len(dataset.training.items())


def test_recommendations_depend_on_request_time(recommender):
    time = START + 50 * DAY
    items, times = ["10", "20", "11", "20", "10"], [time - DAY] * 2 + [time - DAY + 60] + [time] * 2
    requests = [History(items, times, time + delay) for delay in (60, 20 * DAY)]
    soon, later = recommender.recommend(requests, k=20)
    assert [item for item in soon.items if item != LATE_ITEM][:2] in (["11", "21"], ["21", "11"])
    soon_mass, later_mass = (
        np.exp(result.scores)[np.isin(result.items, ["10", "20"])].sum() for result in (soon, later)
    )
    assert later_mass > soon_mass + 0.05


def test_order_within_basket_changes_no_recommendation(recommender):
    histories = [History(items, [START] * 3) for items in (["2", "4", "6"], ["6", "2", "4"])]
    first, second = recommender.recommend(histories)
    assert first == second


def test_request_without_times_gets_repeats_and_successors(recommender):
    (items,) = recommend_items(recommender, ["10", "20", "11", "20", "10"])
    assert set(items) <= {"10", "11", "20", "21"}


def test_served_model_knows_held_out_events(timed_run, recommender):
    history = History(["10", "20"], [START] * 2, START + 101 * DAY)
    served, evaluated = (
        model.recommend([history], k=20)[0].items
        for model in (recommender, Recommender(timed_run, refit=False))
    )
    assert LATE_ITEM in served
    assert LATE_ITEM not in evaluated


def test_empty_history_gets_items_that_are_popular_lately(recommender):
    assert recommend_items(recommender, [])[0][0] == LATE_ITEM


@pytest.mark.parametrize("held_out_fraction", [0.1, 0.2], ids=["test", "validation"])
def test_held_out_events_change_no_weight_or_table(timed_run, tmp_path, held_out_fraction):
    rows, rng = generate_rows(), np.random.default_rng(1)
    start = np.sort(rows[:, 2])[-int(held_out_fraction * len(rows)) + 1]
    held_out_mask = rows[:, 2] >= start
    rows[held_out_mask, 1] = rng.integers(ITEM_COUNT, size=held_out_mask.sum())
    run = train_on_rows(rng.permutation(rows), tmp_path, refit=False)
    assert_same_models(run, timed_run)
    mixers, expected = (RunDirectory(path).read_manifest().mixers for path in (run, timed_run))
    assert (mixers == expected) == (held_out_fraction == 0.1)
