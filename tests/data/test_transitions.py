"""Tests of sparse transition counts against dense Python loops."""

import itertools

import builders
import numpy as np
import pytest
from scipy import sparse

from soda_jax.data import transitions
from soda_jax.data.transitions import (
    compute_transition_scores,
    iterate_transition_counts,
    keep_row_top_k,
    sort_row_entries,
)

# Items from 12 on have no events. Truncation leaves events that belong to no sequence.
ITEM_COUNT, LOG = 15, builders.create_random_log(25, 12, item_count=12).take_latest(9)
MATRIX = sparse.csr_array([[1.0, 2, 2, 2], [0, 0, 0, 0], [0, 3, 0, 5]])


def count_expected_transitions(gaps=range(1, 6)):
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for items in LOG.to_lists():
        for (start, source), (end, successor) in itertools.permutations(enumerate(items), 2):
            if end - start in gaps:
                counts[source, successor] += 1 / abs(end - start)
    return counts


@pytest.fixture(params=[16, 2**17])
def set_block_size(request, monkeypatch):
    monkeypatch.setattr(transitions, "_ENTRIES_PER_BLOCK", request.param)


@pytest.mark.usefixtures("set_block_size")
@pytest.mark.parametrize("gaps", [range(1, 6), [-5, -1, 2]])
def test_iterate_transition_counts_matches_python_loop(gaps):
    counts = sparse.vstack(list(iterate_transition_counts(LOG, ITEM_COUNT, np.float64, gaps)))
    np.testing.assert_allclose(counts.toarray(), count_expected_transitions(gaps))


@pytest.mark.usefixtures("set_block_size")
def test_compute_transition_scores_normalizes_rows_before_truncating():
    counts = count_expected_transitions()
    expected = counts / np.sqrt(1 + counts.sum(axis=1, keepdims=True))
    scores = compute_transition_scores(LOG, ITEM_COUNT, normalize=True, max_successors=3).toarray()
    assert np.count_nonzero(scores, axis=1).tolist() == [3] * 12 + [0] * 3
    np.testing.assert_allclose(scores[scores > 0], expected[scores > 0], rtol=1e-5)
    np.testing.assert_allclose(np.sort(scores)[:, -3:], np.sort(expected)[:, -3:], rtol=1e-5)


def test_compute_transition_scores_is_empty_for_single_event_sequences():
    scores = compute_transition_scores(LOG.take_latest(1), ITEM_COUNT, max_successors=3)
    assert (scores.shape, scores.nnz) == ((ITEM_COUNT, ITEM_COUNT), 0)


def test_sort_row_entries_orders_by_descending_value():
    entries, ranks = sort_row_entries(MATRIX)
    assert MATRIX.indices[entries].tolist() == [1, 2, 3, 0, 3, 1]
    assert ranks.tolist() == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    ("tie_ranks", "expected_row"), [(None, [0, 2, 2, 0]), (np.array([0, 3, 2, 1]), [0, 0, 2, 2])]
)
def test_keep_row_top_k_resolves_ties_by_tie_ranks_or_storage_order(tie_ranks, expected_row):
    truncated = keep_row_top_k(MATRIX, 2, tie_ranks)
    assert truncated.toarray().tolist() == [expected_row, [0, 0, 0, 0], [0, 3, 0, 5]]


def test_compute_transition_scores_skips_own_basket_and_negative_feedback():
    log, counts = builders.create_timed_log(25, 14), np.zeros((builders.ITEM_COUNT,) * 2)
    for events in builders.list_events(log):
        positives = [event for event in events if event.is_target]
        for source in positives:
            later = [event for event in positives if event.time > source.time]
            for gap, successor in enumerate(later[:5], 1):
                counts[source.item, successor.item] += 1 / gap
    scores = compute_transition_scores(log, builders.ITEM_COUNT, np.float64)
    np.testing.assert_allclose(scores.toarray(), counts)
