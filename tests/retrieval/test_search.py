"""Tests of beam search and sampling against exhaustive scoring."""

import functools
import itertools

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT, LAYOUTS, MAX_HISTORY
from scipy.special import log_softmax

from soda_jax.data.batches import build_history_batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.gumbel import create_sampling
from soda_jax.retrieval import buckets
from soda_jax.retrieval.prefix_matching import insert_prefix_matches
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runtime.mesh import Mesh

LOG, CATALOGUE = builders.create_random_log(7, 2 * MAX_HISTORY), builders.create_catalogue()


def compute_code_log_p(layout, ids):
    """Return `[user, id, level]` log-probabilities, by teacher forcing all IDs for all users."""
    rows = np.repeat(np.arange(len(LOG)), len(ids))[:, None]
    ids = np.tile(ids, (len(LOG), 1))[:, None]

    @jax.jit
    def compute_logits(model, catalogue, batch):
        backbone = model.to_module().backbone
        context = backbone.encode_history(catalogue, batch, Dropout(), False)
        return backbone.decode_targets(context, ids, Dropout()).logits

    batch = build_history_batch(LOG.take_latest(MAX_HISTORY), rows, MAX_HISTORY)
    logits = compute_logits(builders.create_model(layout), CATALOGUE, batch)
    log_p = log_softmax(np.float64(logits), axis=-1)
    return np.take_along_axis(log_p, ids[..., None], -1).reshape(len(LOG), -1, ids.shape[-1])


@functools.cache
def compute_catalogue_log_p(layout):
    return compute_code_log_p(layout, CATALOGUE.ids)


def run_reference_beam_search(ids, log_p, width):
    """Return the best rows of `ids` in rank order, given their `[id, level]` log-probabilities."""
    ids, beam = list(map(tuple, ids.tolist())), [()]
    for length in range(1, log_p.shape[1] + 1):
        scores = {
            codes[:length]: log_p[row, :length].sum()
            for row, codes in enumerate(ids)
            if codes[: length - 1] in beam
        }
        beam = sorted(scores, key=scores.get, reverse=True)[:width]
    return [ids.index(codes) for codes in beam]


def create_searcher(layout="one_pass"):
    return Searcher(builders.create_model(layout), CATALOGUE, Mesh.create())


def sample_items(seed):
    return create_searcher().search(LOG, 3, LOG, sampling=create_sampling(1.0, seed)).items


@pytest.mark.parametrize("layout", LAYOUTS)
def test_search_with_full_width_beam_matches_exhaustive_scoring(layout):
    scores = compute_catalogue_log_p(layout).sum(axis=-1)
    ranking = create_searcher(layout).search(LOG, ITEM_COUNT)
    np.testing.assert_array_equal(ranking.items, np.argsort(-scores, axis=1))
    np.testing.assert_allclose(ranking.scores, -np.sort(-scores, axis=1), atol=1e-4)


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_search_with_narrow_beam_matches_reference_over_eligible_items(exclude_seen):
    ranking = create_searcher().search(LOG, 3, LOG if exclude_seen else None)
    for user, history in enumerate(LOG.to_lists()):
        eligible = np.setdiff1d(np.arange(ITEM_COUNT), history if exclude_seen else [])
        log_p = compute_catalogue_log_p("one_pass")[user, eligible]
        expected = eligible[run_reference_beam_search(CATALOGUE.ids[eligible], log_p, 3)]
        np.testing.assert_array_equal(ranking.items[user], expected)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_search_with_and_without_seen_equals_separate_searches(temperature):
    searcher, sampling = create_searcher(), create_sampling(temperature, 0)
    expected = [searcher.search(LOG, 3, excluded, sampling=sampling) for excluded in (None, LOG)]
    assert (expected[0].items != expected[1].items).any()
    rankings = searcher.search_with_and_without_seen(LOG, 3, sampling=sampling)
    np.testing.assert_array_equal(rankings, expected)


def test_search_with_and_without_seen_reuses_the_program_of_validation():
    with builders.record_compilations() as names:
        create_searcher().search(LOG, 5)
        create_searcher().search_with_and_without_seen(LOG, 5)
    assert names == ["jit(run_beam_search)"]


def test_iterate_batches_starts_with_one_batch_of_each_shape():
    lengths = np.repeat([5, 10, 20], 1100)
    requirements = buckets.BatchRequirements(lengths, lengths, 30, False)
    batches = list(buckets.OfflineBucketPolicy(20, 4, 1).iterate_batches(requirements))
    assert [batch.history_slots for batch in batches[:3]] == [5, 10, 20]
    users = np.concatenate([batch.users for batch in batches])
    assert sorted(users[users >= 0]) == list(range(len(lengths)))


def test_search_returns_all_eligible_items_when_nearly_all_are_excluded():
    rng, unseen_counts = np.random.default_rng(0), [3, 3, 3, 2, 1, 0]
    orders = [rng.permutation(ITEM_COUNT).tolist() for _ in unseen_counts]
    log = builders.create_sequences(
        [order[count:] * 8 for order, count in zip(orders, unseen_counts, strict=True)]
    )
    rankings = create_searcher().search(log, 3, log).items.tolist()
    for items, order, count in zip(rankings, orders, unseen_counts, strict=True):
        assert sorted(items[:count]) == sorted(order[:count])
        assert items[count:] == [-1] * (3 - count)


def test_search_is_independent_of_batch_size_and_row_length(monkeypatch):
    monkeypatch.setattr(buckets, "_BEAMS_PER_CPU_BATCH", 2 * ITEM_COUNT)
    monkeypatch.setattr(buckets, "_MIN_TOKENS", 9)
    monkeypatch.setattr(buckets, "_MIN_USERS_PER_CPU_BUCKET", 1)
    assert LOG.lengths.min() <= MAX_HISTORY // 2
    expected = np.argsort(-compute_catalogue_log_p("published").sum(axis=-1), axis=1)
    ranking = create_searcher("published").search(LOG, ITEM_COUNT)
    np.testing.assert_array_equal(ranking.items, expected)


def test_generate_ids_matches_reference_over_all_code_combinations():
    all_ids = np.array(list(itertools.product(range(5), repeat=3)), np.int32)
    log_p = compute_code_log_p("one_pass", all_ids)
    expected = [all_ids[run_reference_beam_search(all_ids, user_log_p, 6)] for user_log_p in log_p]
    np.testing.assert_array_equal(create_searcher().generate_ids(LOG, 6), expected)


def test_find_items_maps_unassigned_ids_to_minus_one():
    searcher = create_searcher()
    ids = searcher.generate_ids(LOG, 6)
    items_by_id = {tuple(codes): item for item, codes in enumerate(CATALOGUE.ids.tolist())}
    expected = [[items_by_id.get(tuple(codes), -1) for codes in beam] for beam in ids.tolist()]
    assert np.min(expected) == -1 < np.max(expected)
    assert searcher.find_items(ids).tolist() == expected


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_search_samples_from_tempered_model_without_replacement(temperature):
    ids, log_p, history = CATALOGUE.ids, compute_catalogue_log_p("one_pass")[0], LOG.to_lists()[0]
    eligible = [item for item in range(ITEM_COUNT) if item not in history]
    first_draw_p = np.zeros(ITEM_COUNT)
    first_draw_p[eligible] = 1
    for item, level in itertools.product(eligible, range(3)):
        sibling_weights = {
            ids[other, level]: np.exp(log_p[other, level] / temperature)
            for other in eligible
            if (ids[other, :level] == ids[item, :level]).all()
        }
        first_draw_p[item] *= sibling_weights[ids[item, level]] / sum(sibling_weights.values())
    odds = first_draw_p / (1 - first_draw_p)
    second_draw_p = first_draw_p * (odds.sum() - odds)

    log, sampling = LOG[np.zeros(6000, int)], create_sampling(temperature, 0)
    draws = create_searcher().search(log, 3, log, sampling=sampling).items
    assert all(len(set(row) - set(history)) == 3 for row in draws.tolist())
    for rank, probabilities in enumerate((first_draw_p, second_draw_p)):
        counts, expected = np.bincount(draws[:, rank], minlength=ITEM_COUNT), 6000 * probabilities
        assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 1).all()


def test_search_samples_depend_on_seed():
    assert (sample_items(seed=0) != sample_items(seed=1)).any()


def test_search_samples_are_independent_of_batch_size(monkeypatch):
    expected = sample_items(seed=0)
    monkeypatch.setattr(buckets, "_BEAMS_PER_CPU_BATCH", 6)
    np.testing.assert_array_equal(sample_items(seed=0), expected)


@pytest.mark.parametrize(
    ("max_new_count", "expected"),
    [(0, [7, 8, 9, -1, -1]), (1, [7, 50, 8, 9, -1]), (9, [7, 50, 52, 51, 8])],
)
def test_insert_prefix_matches_adds_new_items_once_up_to_limit(max_new_count, expected):
    rankings = insert_prefix_matches(
        generated_ids=np.array([[[1, 1, 0], [2, 2, 0], [1, 1, 1], [3, 3, 0], [4, 4, 4]]]),
        known_items=np.array([[7, -1, 8, 9, -1]]),
        new_prefixes=np.array([[1, 1], [2, 2], [1, 1], [5, 5]]),
        new_items=np.arange(50, 54),
        max_new_count=max_new_count,
        k=5,
    )
    assert rankings.tolist() == [expected]


def test_restricted_scope_matches_reference_without_compiling():
    searcher, rng = create_searcher(), np.random.default_rng(0)
    searcher.search(LOG, 3, LOG)
    all_log_p = compute_catalogue_log_p("one_pass")
    with builders.record_compilations() as names:
        for allowed_count in (5, 12, 35):
            allowed = rng.permutation(ITEM_COUNT)[:allowed_count]
            restricted = searcher.withdraw_items(allowed[:1])
            scope = restricted.create_scope(None, allowed[1:2], restricted.create_scope(allowed))
            rankings = restricted.search(LOG, 3, LOG, scope=scope).items
            for items, history, log_p in zip(rankings, LOG.to_lists(), all_log_p, strict=True):
                eligible = np.setdiff1d(allowed[2:], history)
                rows = run_reference_beam_search(CATALOGUE.ids[eligible], log_p[eligible], 3)
                assert items[items >= 0].tolist() == eligible[rows].tolist()
    assert names == []
