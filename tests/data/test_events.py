"""Tests of the canonical order within baskets."""

import builders
import numpy as np
import pytest

from soda_jax.data.events import UNKNOWN_TIME, find_basket_order


@pytest.mark.parametrize("seed", range(5))
def test_find_basket_order_ignores_input_order(seed):
    log, rng = builders.create_timed_log(30, 20, seed), np.random.default_rng(seed)
    items, users = log.events % 3, log.flatten_events()[0]  # Baskets have duplicate items.
    table = np.column_stack([users, log.columns["time"], items, log.columns["is_target"]])

    def sort_rows(rows):
        columns = {"time": rows[:, 1], "is_target": rows[:, 3]}
        return rows[find_basket_order(log.lengths, rows[:, 2], columns)]

    shuffled = table[np.lexsort([rng.random(len(table)), table[:, 1], users])]
    assert not np.array_equal(shuffled, table)
    np.testing.assert_array_equal(sort_rows(shuffled), sort_rows(table))
    np.testing.assert_array_equal(sort_rows(table)[:, :2], table[:, :2])
    assert sorted(sort_rows(table).tolist()) == sorted(table.tolist())


def test_find_basket_order_keeps_events_without_times_in_order():
    order = find_basket_order(np.array([9]), np.arange(9), {"time": np.full(9, UNKNOWN_TIME)})
    assert order.tolist() == list(range(9))
