"""The arrays that `padded_history` builds under `jit`, against those built on the host."""

import jax
import numpy as np
import pytest

from soda_jax import History
from soda_jax.data.batches import build_history_batch, build_history_columns
from soda_jax.data.padded_history import (
    PaddedHistory,
    build_latest_batch,
    pad_newest_first,
    sort_history,
)
from soda_jax.data.strings import Strings
from soda_jax.inference.history import HistoryEncoder
from soda_jax.inference.item_id_map import ItemIdMap

ITEM_COUNT, ROW_COUNT, SLOT_COUNT, MAX_HISTORY, LIST_SIZE = 9, 40, 12, 5, 16
END_TIME, EVENT_TYPES = 1_700_000_000_000_000, ("buy", "view")
NAT = np.datetime64("NaT", "us")


def to_words(times):
    return np.array(times, "datetime64[us]")[..., None].view(np.int32)


def build_arrays(history):
    history = sort_history(history, END_TIME)
    batch = build_latest_batch(history, MAX_HISTORY)
    return batch._asdict(), *pad_newest_first(history, LIST_SIZE), history.has_valid_times


@pytest.fixture(scope="module")
def requests():
    """Unsorted events with padding between them. Times differ in either word or not at all."""
    rng, shape = np.random.default_rng(0), (ROW_COUNT, SLOT_COUNT)
    items = np.where(
        rng.random(shape) < rng.random((ROW_COUNT, 1)), -1, rng.integers(4, size=shape)
    )
    items[:, 3] = ITEM_COUNT - 1
    offsets = rng.choice([-(2**51), -(2**32), -1_500_001, 0, 1, 2**31, 10**13], shape)
    times = (END_TIME + offsets - rng.choice([0, 10**14], (ROW_COUNT, 1))).astype("datetime64[us]")
    time = np.where(rng.random(ROW_COUNT) < 0.5, times.max(axis=1), NAT)
    times[::4] = NAT
    event_types = rng.integers(-1, 2, shape, np.int32)
    ratings = rng.choice(np.array([np.nan, 1, 5], np.float32), shape)
    return items.astype(np.int32), times, time, event_types, ratings, rng.random(shape) < 0.5


@pytest.fixture(scope="module")
def sequences(requests):
    item_ids = Strings([str(item) for item in range(ITEM_COUNT)])
    histories = [
        History(
            [str(item) for item in items],
            None if np.isnat(times[0]) else list(times),
            None if np.isnat(time) else time,
            [(*EVENT_TYPES, None)[index] for index in event_types],
            ratings.tolist(),
            is_target.tolist(),
        )
        for items, times, time, event_types, ratings, is_target in zip(*requests, strict=True)
    ]
    encoder = HistoryEncoder(ItemIdMap(item_ids, item_ids), EVENT_TYPES, END_TIME)
    return encoder.encode_histories([("u", x) for x in histories], skip_unknown=True)


@pytest.fixture(scope="module")
def build_rows(sequences):
    """Go through `jax.export`, whose lowering has to keep the 64-bit types."""
    jitted = jax.jit(lambda *arrays: jax.vmap(build_arrays)(PaddedHistory(*arrays)))

    def call_exported(items, times, time, *feedback):
        arrays = items, sequences.users, to_words(times), to_words(time), *feedback
        outputs = jax.export.export(jitted)(*arrays).call(*arrays)
        return jax.tree.map(lambda x: np.array(x[:, 0] if x.ndim > 1 else x), outputs)

    return call_exported


@pytest.fixture(scope="module")
def rows(build_rows, requests):
    return build_rows(*requests)


def test_build_latest_batch_equals_the_host_batch(rows, sequences):
    indices = np.arange(ROW_COUNT)[:, None]
    expected = build_history_batch(sequences.take_latest(MAX_HISTORY), indices, MAX_HISTORY)
    event_mask = expected.segments > 0

    def assert_equal(actual, expected):
        mask = event_mask if expected.shape == event_mask.shape else ...
        np.testing.assert_array_equal(actual[mask], expected[mask], strict=True)

    jax.tree.map(assert_equal, rows[0], expected._asdict())
    np.testing.assert_array_equal(rows[0]["segments"], expected.segments)


def test_pad_newest_first_equals_the_host_columns(rows, sequences):
    _, items, columns, _ = rows
    np.testing.assert_array_equal(items, sequences.to_newest_first(LIST_SIZE))
    expected = build_history_columns(sequences, LIST_SIZE)
    assert columns.keys() == expected.keys()
    for name, column in columns.items():
        np.testing.assert_array_equal(column[items >= 0], expected[name][items >= 0], strict=True)


def test_sort_history_flags_partial_times_and_events_after_the_request(build_rows, requests):
    items, times, time, *feedback = (array.copy() for array in requests)
    items[1, 0], times[1, 0] = 0, NAT
    time[2] = times[2, 3] - np.timedelta64(1, "us")
    assert np.flatnonzero(~build_rows(items, times, time, *feedback)[-1]).tolist() == [1, 2]
