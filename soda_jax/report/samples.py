"""The recommendations of a few random users, by title."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from soda_jax.config.recipe import METRIC_CUTOFFS
from soda_jax.data.sequences import Sequences
from soda_jax.runs.item_tables import RunItems

_USER_COUNT, _ITEMS_PER_LIST = 6, 5


class UserSample(NamedTuple):
    history: list[str]
    history_length: int
    recommended: list[str]
    targets: list[str]
    """Some items of the next basket, the best ranked first."""
    target_count: int
    hit_ranks: list[int]
    """The ranks, from 1, of all its items in the top 20."""


def _draw_indices(count: int) -> Int[np.ndarray, " sample"]:
    """The seed is fixed, so that all runs on one log show the same users."""
    return np.random.default_rng(0).choice(count, min(count, _USER_COUNT), replace=False)


def create_random_histories(item_count: int) -> Sequences:
    """Return histories of one random item, for a run without its data."""
    items = _draw_indices(item_count)
    return Sequences.from_lists(items[:, None].tolist(), [""] * len(items))


def sample_users(
    items: RunItems,
    histories: Sequences,
    targets: Sequences | None,
    rankings: Int[np.ndarray, "user rank"],
) -> list[UserSample]:
    """Draw targets uniformly, whether or not their ranking has a hit."""

    def get_title(item: int) -> str:
        return items.titles[item] or items.item_ids[item]

    users, samples = _draw_indices(len(histories)), []
    latest_items = histories[users].take_latest(_ITEMS_PER_LIST).to_lists()
    for user, history in zip(users, latest_items, strict=True):
        ranking = [item for item in rankings[user, : max(METRIC_CUTOFFS)].tolist() if item >= 0]
        basket = [] if targets is None else targets[user : user + 1].items().tolist()
        hits = [item for item in ranking if item in basket]
        samples.append(
            UserSample(
                [get_title(item) for item in history],
                int(histories.lengths[user]),
                [get_title(item) for item in ranking[:_ITEMS_PER_LIST]],
                [get_title(item) for item in list(dict.fromkeys(hits + basket))[:_ITEMS_PER_LIST]],
                len(basket),
                [ranking.index(item) + 1 for item in hits],
            )
        )
    return samples
