"""Tests of `Recommender`: item filters, the popularity fallback and streaming."""

import json
import shutil

import builders
import numpy as np
import pytest

from soda_jax import History, Options, Recommender

DATASET = builders.create_small_shop()
HISTORIES = [[DATASET.item_ids[index] for index in row] for row in DATASET.log[:4].to_lists()]
REQUESTS = [("", history) for history in [[], *HISTORIES[:3]] * 2]
SAMPLING_OPTIONS = Options(temperature=1.0, seed=3)
CHUNK_SIZE_NAME = "soda_jax.inference.request_runner._MAX_HISTORIES_PER_CHUNK"


@pytest.fixture(scope="module")
def beam_recommender(trained_run):
    return Recommender(trained_run)


@pytest.fixture(scope="module")
def recommender(default_run):
    return Recommender(default_run)


@pytest.fixture(scope="module")
def popular_items():
    counts = np.bincount(np.concatenate([row[:-2] for row in DATASET.log.to_lists()]))
    return [DATASET.item_ids[index] for index in np.argsort(-counts, kind="stable")]


def test_recommend_with_allow_list_matches_filtered_exhaustive_search(beam_recommender):
    allowed = [*DATASET.item_ids[5::60], HISTORIES[0][0]]
    full_rankings = beam_recommender.recommend(HISTORIES, k=len(DATASET.item_ids))
    results = beam_recommender.recommend(HISTORIES, 20, allow=allowed)
    for (items, scores, _), result in zip(full_rankings, results, strict=True):
        expected = {item: x for item, x in zip(items, scores, strict=True) if item in allowed}
        assert result.items == list(expected)
        assert result.scores == pytest.approx(list(expected.values()), abs=1e-4)


@pytest.mark.parametrize("max_masked_items", [0, 2048])
def test_recommend_returns_k_items_despite_block_list(recommender, monkeypatch, max_masked_items):
    monkeypatch.setattr("soda_jax.retrieval.searcher.MAX_MASKED_ITEMS", max_masked_items)
    blocked = {
        item for result in recommender.recommend(HISTORIES, 20, True) for item in result.items
    }
    results = recommender.recommend(HISTORIES, 20, True, block=sorted(blocked))
    for history, result in zip(HISTORIES, results, strict=True):
        assert len(set(result.items) - blocked - set(history)) == 20


def test_recommend_restricts_scorer_proposals_to_allow_list(recommender):
    allowed = DATASET.item_ids[:7]
    results = recommender.recommend(HISTORIES, allow=allowed, block=allowed[:2])
    for history, result in zip(HISTORIES, results, strict=True):
        assert sorted(result.items) == sorted(set(allowed[2:]) - set(history))


def test_recommend_returns_nothing_for_empty_allow_list(recommender):
    assert recommender.recommend(HISTORIES, allow=[])[0].items == []


def test_recommend_returns_popular_items_without_known_history(recommender, popular_items):
    empty, known, unknown = recommender.recommend(
        [[], ["P001"], ["unknown"]], 5, block=popular_items[:1], skip_unknown=True
    )
    assert empty == unknown
    assert (empty.items, empty.popular, known.popular) == (popular_items[1:6], True, False)


def test_recommend_applies_allow_list_to_popular_items(recommender, popular_items):
    (result,) = recommender.recommend([[]], 2, allow=popular_items[9:6:-1])
    assert result.items == popular_items[7:9]


def test_recommend_command_reports_popularity_fallback(run_command, default_run):
    arguments = "recommend", "--run", default_run, "--history="
    assert json.loads(run_command(*arguments, "--json"))["popular"]
    assert "most popular" in run_command(*arguments)


def test_stream_reads_one_chunk_at_a_time(recommender, monkeypatch):
    monkeypatch.setattr(CHUNK_SIZE_NAME, 4)
    requests = iter(REQUESTS)
    assert next(recommender.stream(requests, SAMPLING_OPTIONS)).popular
    assert len(list(requests)) == 4


def test_stream_samples_depend_on_request_index_not_chunk_size(recommender, monkeypatch):
    expected = [result.items for result in recommender.stream(REQUESTS, SAMPLING_OPTIONS)]
    monkeypatch.setattr(CHUNK_SIZE_NAME, 4)
    assert [result.items for result in recommender.stream(REQUESTS, SAMPLING_OPTIONS)] == expected
    assert expected[1] != expected[5]


@pytest.fixture(scope="module")
def timed_recommender(default_run, tmp_path_factory):
    """The default run, with a manifest that has times and does not exclude seen items."""
    run = shutil.copytree(default_run, tmp_path_factory.mktemp("timed") / "run")
    shutil.rmtree(run / "refit", ignore_errors=True)
    fields = {"end_time": 50 * 10**6, "exclude_seen": False}
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | fields))
    return Recommender(run)


@pytest.mark.parametrize(("exclude_seen", "expected"), [(None, HISTORIES[0][:1]), (True, [])])
def test_recommend_excludes_seen_items_as_manifest_unless_overridden(
    timed_recommender, exclude_seen, expected
):
    results = timed_recommender.recommend(HISTORIES, 1, exclude_seen, allow=HISTORIES[0][:1])
    assert results[0].items == expected


def test_recommend_passes_times_to_searcher(timed_recommender, monkeypatch):
    searches, search = [], timed_recommender.searcher.search_with_details

    def record_search(histories, *arguments, **keywords):
        searches.append(histories)
        return search(histories, *arguments, **keywords)

    monkeypatch.setattr(timed_recommender.searcher, "search_with_details", record_search)
    timed_recommender.recommend([[], History(["P002", "P001"], [2, 1]), *HISTORIES[1:]])
    assert searches[0][:1].get_column("time").tolist() == [10**6, 2 * 10**6]
    assert searches[0].request_times[0] == 50 * 10**6


def test_recommend_command_sorts_by_times_and_echoes_time(run_command, default_run, tmp_path):
    requests = [
        {"user": "a", "history": ["P001", "P500"], "times": [1, 2], "time": "2030-01-01"},
        {"user": "a", "history": ["P500", "P001"], "times": [2, 1], "time": 1893456000},
        {"user": "a", "history": ["P500", "P001"]},
    ]
    path = tmp_path / "histories.jsonl"
    path.write_text("\n".join(map(json.dumps, requests)))
    output = run_command("recommend", "--run", default_run, "--histories", path)
    ordered, unordered, untimed = map(json.loads, output.splitlines())
    assert (ordered["time"], unordered["time"]) == ("2030-01-01", 1893456000)
    assert "time" not in untimed
    assert ordered["items"] == unordered["items"] != untimed["items"]


def test_recount_fits_scorers_on_given_events_only_in_its_result(default_run):
    recommender = Recommender.load_as_trained(default_run)
    histories = DATASET.log[:4]
    original = recommender.searcher.search(histories, recommender.beam, histories)
    same = recommender.recount(DATASET.training).search(histories, recommender.beam, histories)
    np.testing.assert_allclose(same.scores, original.scores, atol=1e-5)
    changed = recommender.recount(DATASET.log).search(histories, recommender.beam, histories)
    assert not np.allclose(changed.scores, original.scores)
    np.testing.assert_equal(
        recommender.searcher.search(histories, recommender.beam, histories), original
    )


def test_recount_returns_searcher_of_run_without_scorers(beam_recommender):
    assert beam_recommender.recount(DATASET.log) is beam_recommender.searcher


def test_recommend_command_accepts_title_and_block_file(
    run_command, recommender, default_run, tmp_path
):
    item, title = next(
        pair for pair in recommender.titles.items() if DATASET.titles.count(pair[1]) == 1
    )
    blocked_item, expected_item, *_ = recommender.recommend([[item]])[0].items
    (tmp_path / "ids.txt").write_bytes(f"\ufeff{blocked_item}\r\n\r\n".encode())
    flags = "--like", title.upper(), f"--block=@{tmp_path}/ids.txt", "--json"
    items = json.loads(run_command("recommend", "--run", default_run, *flags))["items"]
    assert blocked_item not in items
    assert expected_item in items


def test_recommend_command_validates_all_histories_before_output(
    run_failing_command, default_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(CHUNK_SIZE_NAME, 1)
    requests = [{"user": "a", "history": ["P001"]}] * 3 + [{"user": "b", "history": ["missing"]}]
    path = tmp_path / "histories.jsonl"
    path.write_text("\n".join(map(json.dumps, requests)))
    message = run_failing_command("recommend", "--run", default_run, "--histories", path)
    assert "'b'" in message
    assert "'missing'" in message


def list_category_items(category):
    pairs = zip(DATASET.item_ids, DATASET.categories, strict=True)
    return [item for item, item_category in pairs if item_category == category]


def test_recommend_with_filter_matches_filtered_exhaustive_search(beam_recommender):
    category, item_count = DATASET.categories[-1], len(DATASET.item_ids)
    expected_items = set(list_category_items(category))
    full_rankings = beam_recommender.recommend(HISTORIES, item_count, True)
    results = beam_recommender.recommend(
        HISTORIES, item_count, True, filter=[f"category={category}"]
    )
    for ranking, result in zip(full_rankings, results, strict=True):
        assert result.items == [item for item in ranking.items if item in expected_items]


@pytest.mark.parametrize("unseen_count", [3, 10])
def test_recommend_with_filter_returns_all_unseen_matches(recommender, unseen_count):
    blocked, *matches = list_category_items(DATASET.categories[0])
    conditions = [f"category={DATASET.categories[0]}", f"category!={DATASET.categories[-1]}"]
    history = matches[unseen_count:]
    (result,) = recommender.recommend([history], 10, True, block=[blocked], filter=conditions)
    assert sorted(result.items) == matches[:unseen_count]


def test_recommend_applies_filter_to_popular_items(recommender, popular_items):
    matches = list_category_items(DATASET.categories[-1])
    (result,) = recommender.recommend([[]], filter=[f"category={DATASET.categories[-1]}"])
    assert result.items == [item for item in popular_items if item in matches][:10]


def test_recommend_evaluates_repeated_filter_once(recommender, monkeypatch):
    conditions = ["category!=a", "category!=b"]
    expected = recommender.recommend([[]], filter=conditions)
    monkeypatch.delattr("soda_jax.inference.attributes.AttributeIndex.mark_matching_items")
    assert recommender.recommend([[]], filter=conditions[::-1]) == expected


def test_rank_sequences_returns_indices_of_stream_and_pads_empty_history(recommender):
    histories = builders.create_sequences([[], *DATASET.log[:4].to_lists()])
    ranking = recommender.rank_sequences(histories, Options(3))
    expected = [
        recommender.titles.get_indices(x.items, "") for x in recommender.recommend(HISTORIES, 3)
    ]
    assert ranking.items.tolist() == [[-1] * 3, *expected]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_explain_changes_no_result(recommender, temperature):
    histories = [[], *HISTORIES]
    plain = recommender.recommend(histories, temperature=temperature)
    explained = recommender.recommend(histories, temperature=temperature, explain=True)
    assert explained == plain
    assert [result.explanations for result in plain] == [None] * len(histories)
    assert [len(result.explanations) for result in explained] == [10] * len(histories)


def test_explain_reports_effect_of_removing_each_history_item(beam_recommender):
    history = ["P001", "P300", "P001", "P600"]
    variants = [[item for item in history if item != removed] for removed in ["", *history[1:]]]
    rankings = beam_recommender.recommend(variants, len(DATASET.item_ids), False)
    full, *others = (dict(zip(items, scores, strict=True)) for items, scores, _ in rankings)
    (result,) = beam_recommender.recommend([history], 5, False, explain=True)
    for item, explanation in zip(result.items, result.explanations, strict=True):
        expected = {
            x: full[item] - other[item] for x, other in zip(history[1:], others, strict=True)
        }
        assert explanation == (pytest.approx(expected, abs=1e-4), {})
        assert list(explanation.history.values()) == sorted(explanation.history.values())[::-1]


def test_explain_compares_only_history_item_with_empty_history(recommender):
    (popular,) = recommender.recommend([[]], len(DATASET.item_ids))
    (result,) = recommender.recommend([["P001"]], 1, explain=True)
    expected = result.scores[0] - popular.scores[popular.items.index(result.items[0])]
    assert result.explanations[0].history == {"P001": pytest.approx(expected, abs=1e-4)}


def test_explain_divides_score_differences_among_scorers(recommender):
    (result,) = recommender.recommend(HISTORIES[:1], explain=True)
    totals = [sum(explanation.scorers.values()) for explanation in result.explanations]
    assert (
        result.explanations[0].scorers.keys()
        == recommender.directory.read_manifest().scorers.keys()
    )
    np.testing.assert_allclose(np.diff(totals), np.diff(result.scores), atol=1e-4)
