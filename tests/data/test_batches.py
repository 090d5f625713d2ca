"""Tests for training batches."""

import itertools
import types
from collections import Counter

import builders
import numpy as np
import pytest
from builders import build_epoch, create_random_log, list_batches
from scipy.linalg import block_diag

from soda_jax.data.batches import Batch
from soda_jax.data.sequences import Sequences
from soda_jax.data.training_batches import TrainingBatches

MAX_HISTORY = 5
# The first row packs two histories and a padding slot. Its first target is inside a history.
PACKED_BATCH = Batch(
    items=np.array([[4, 9, 7, 3, 0], [1, 2, 3, 4, 5]]),
    segments=np.array([[1, 1, 2, 2, 0], [1, 2, 2, 2, 2]]),
    targets=np.array([[9, 6], [8, 5]]),
    target_slots=np.array([[0, 3], [0, 3]]),
    users=np.array([[10, 11], [12, 13]], np.uint32),
    target_mask=np.ones((2, 2), bool),
)


def count_expected_examples(log, one_pass):
    examples = Counter()
    for user, items in zip(log.users, log.to_lists(), strict=True):
        for end in range(1, len(items)):
            length = MAX_HISTORY - (len(items) - 1 - end) % MAX_HISTORY if one_pass else MAX_HISTORY
            examples[user, tuple(items[:end][-length:]), items[end]] += 1
    return examples


@pytest.fixture(scope="module", params=list(itertools.product([False, True], range(5))), ids=str)
def generated_epoch(request):
    one_pass, seed = request.param
    rng = np.random.default_rng(seed)
    histories = [rng.integers(40, size=rng.integers(1, 18)) for _ in range(50)]
    log = Sequences.from_lists(histories, map(str, range(len(histories))))
    source = TrainingBatches(log, MAX_HISTORY, 32, one_pass)
    return types.SimpleNamespace(
        source=source,
        batches=build_epoch(source, seed),
        expected_examples=count_expected_examples(log, one_pass),
    )


def test_plan_epoch_yields_every_example_once(generated_epoch):
    examples = Counter()
    for batch in generated_epoch.batches:
        for row, target in np.argwhere(batch.target_mask):
            slot = batch.target_slots[row, target]
            history_mask = batch.segments[row, : slot + 1] == batch.segments[row, slot]
            history = batch.items[row, : slot + 1][history_mask]
            examples[batch.users[row, target], tuple(history), batch.targets[row, target]] += 1
    assert examples == generated_epoch.expected_examples


@pytest.mark.parametrize("one_pass", [False, True])
def test_plan_epoch_without_histories_has_the_same_targets_in_every_step(one_pass):
    source = TrainingBatches(create_random_log(40, 30), 6, 50, one_pass)
    full, reduced = (
        [
            (batch.targets[batch.target_mask].tolist(), batch.users[batch.target_mask].tolist())
            for batch in list_batches(source.plan_epoch(np.random.default_rng(0), with_histories))
        ]
        for with_histories in (True, False)
    )
    assert reduced == full


def test_plan_epoch_yields_one_shape(generated_epoch):
    assert len({(batch.items.shape, batch.targets.shape) for batch in generated_epoch.batches}) == 1


def test_training_batches_counts_examples_and_steps(generated_epoch):
    assert generated_epoch.source.example_count == generated_epoch.expected_examples.total()
    assert generated_epoch.source.step_count == len(generated_epoch.batches)


def test_compute_ages_counts_back_from_target_slot():
    assert PACKED_BATCH.compute_ages().tolist() == [[[0, -1, -2, -3, -4], [3, 2, 1, 0, -1]]] * 2


def test_compute_history_mask_excludes_other_histories_later_events_and_padding():
    expected = [[[1, 0, 0, 0, 0], [0, 0, 1, 1, 0]], [[1, 0, 0, 0, 0], [0, 1, 1, 1, 0]]]
    np.testing.assert_array_equal(PACKED_BATCH.compute_history_mask(), expected)


def test_compute_causal_mask_is_lower_triangular_within_histories():
    expected = [
        block_diag(*(np.tri(length) for length in lengths)) for lengths in ([2, 2, 1], [1, 4])
    ]
    np.testing.assert_array_equal(PACKED_BATCH.compute_causal_mask(), expected)


@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_plan_epoch_predicts_each_positive_event_from_earlier_baskets(one_pass, seed):
    log = builders.create_timed_log(40, 30, seed)
    events_by_user = dict(zip(log.users, builders.list_events(log), strict=True))
    expected = Counter(
        (user, event.item, event.time)
        for user, events in events_by_user.items()
        for event in events
        if event.is_target and event.time > events[0].time
    )
    actual, source = Counter(), TrainingBatches(log, MAX_HISTORY, 32, one_pass)
    for batch in build_epoch(source):
        history_masks = np.asarray(batch.compute_history_mask())
        for index in map(tuple, np.argwhere(batch.target_mask)):
            user, time, slots = batch.users[index], batch.times[index], history_masks[index]
            actual[user, batch.targets[index], time] += 1
            history = [event for event in events_by_user[user] if event.time < time][-slots.sum() :]
            items, times, target_flags = map(list, zip(*history, strict=True))
            assert batch.items[index[0], slots].tolist() == items
            assert batch.columns["is_target"][index[0], slots].tolist() == target_flags
            gaps = batch.columns["gap"][index[0], slots]
            np.testing.assert_array_equal(gaps, np.diff(times, prepend=np.nan))
            assert batch.elapsed[index] == time - times[-1]
    assert actual == expected
