"""Merging later items and events into a dataset, against a merge of Python lists."""

import collections
import dataclasses

import numpy as np
import pytest

from soda_jax.data.dataset import Dataset
from soda_jax.data.merging import merge_events, merge_items


def create_dataset(rows, has_times=True):
    """`rows` are (user, time, item, type)."""
    rows = sorted(rows, key=lambda row: row[:2])
    users, _, items, types = (sorted(set(values)) for values in zip(*rows, strict=True))
    columns = {
        "time": np.array([row[1] for row in rows], np.int64),
        "type": np.array([types.index(row[3]) for row in rows], np.int32),
    }
    lengths = np.array([sum(row[0] == user for row in rows) for user in users])
    events = np.array([items.index(row[2]) for row in rows], np.int32)
    dataset = Dataset(items, [""] * len(items), [""] * len(items), users, lengths, events)
    if not has_times:
        return dataset
    offsets = np.column_stack([lengths, lengths])
    return dataclasses.replace(
        dataset, event_columns=columns, event_types=types, split_offsets=offsets
    )


def list_rows(dataset):
    users, columns = dataset.log.flatten_events()[0], dataset.event_columns
    events = zip(users.tolist(), columns["time"], dataset.events, columns["type"], strict=True)
    return [
        (dataset.user_ids[user], int(time), dataset.item_ids[int(item)], dataset.event_types[type])
        for user, time, item, type in events
    ]


def generate_rows(rng, size):
    return [
        (f"u{rng.integers(size)}", int(rng.integers(4)), f"i{rng.integers(size)}", str(kind))
        for kind in rng.choice(["view", "buy", "cart", "like"][:size], 150)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_merge_events_takes_union_of_multisets(seed):
    rng = np.random.default_rng(seed)
    stored_rows, given_rows = generate_rows(rng, 3), generate_rows(rng, 4)
    stored = create_dataset(stored_rows)
    merged, new_mask = merge_events(stored, create_dataset(given_rows))
    rows = list_rows(merged)
    stored_counts, given_counts = map(collections.Counter, (stored_rows, given_rows))
    assert collections.Counter(rows) == stored_counts | given_counts
    new_rows = [row for row, is_new in zip(rows, new_mask, strict=True) if is_new]
    assert collections.Counter(new_rows) == given_counts - stored_counts
    assert [row[:2] for row in rows] == sorted(row[:2] for row in rows)
    assert list(merged.item_ids)[:3] == stored.item_ids
    assert merged.event_types[:3] == stored.event_types
    assert not merge_events(merged, create_dataset(given_rows))[1].any()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"u": "de"}, {"u": "abcabde"}),
        ({"u": "abcabd"}, {"u": "abcabd"}),
        ({"u": "abd"}, {"u": "abcabd"}),
        ({"u": "bc", "v": "a"}, {"u": "abcab", "v": "a"}),
        ({"u": "c", "w": "ab"}, {"u": "abcabc", "w": "ab"}),
    ],
)
def test_merge_events_without_times_skips_overlap(given, expected):
    def create_untimed(histories):
        rows = [
            (user, *event, "") for user, items in histories.items() for event in enumerate(items)
        ]
        return create_dataset(rows, has_times=False)

    merged, _ = merge_events(create_untimed({"u": "abcab", "v": "a"}), create_untimed(given))
    histories = ("".join(merged.item_ids[item] for item in x) for x in merged.log.to_lists())
    assert dict(zip(merged.user_ids, histories, strict=True)) == {"v": "a"} | expected


def test_merge_items_replaces_only_given_values():
    dataset = dataclasses.replace(
        create_dataset([("u", 0, item, "") for item in "abc"]),
        titles=["A", "B", "C"],
        attributes={"price": ["1", "2", "3"], "brand": ["x", "y", "z"]},
    )
    attributes = {"price": ["9", "", "7"], "stock": ["4", "5", "6"]}
    merged = merge_items(dataset, ["d", "b", "a"], ["D", "", "A2"], attributes)
    assert merged.item_ids == list("abcd")
    assert merged.titles == ["A2", "B", "C", "D"]
    assert merged.attributes == {
        "price": ["7", "", "3", "9"],
        "brand": ["x", "y", "z", ""],
        "stock": ["6", "5", "", "4"],
    }
