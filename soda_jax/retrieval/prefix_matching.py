"""TIGER's way to recommend items that no model was trained on."""

import numpy as np
from jaxtyping import Int

from soda_jax.tokenization.semantic_ids import find_rows


def insert_prefix_matches(
    generated_ids: Int[np.ndarray, "user beam level"],
    known_items: Int[np.ndarray, "user beam"],
    new_prefixes: Int[np.ndarray, "new prefix"],
    new_items: Int[np.ndarray, " new"],
    max_new_count: int,
    k: int,
) -> Int[np.ndarray, "user k"]:
    """Expand each generated ID to its known item, if any, then the new items with its prefix.

    At most `max_new_count` of a user's `k` items are new. Empty ranks are -1.
    """
    groups: dict[int, list[int]] = {}
    for group, item in zip(find_rows(new_prefixes, new_prefixes), new_items, strict=True):
        groups.setdefault(int(group), []).append(int(item))
    matches = find_rows(new_prefixes, generated_ids[..., : new_prefixes.shape[1]])
    rankings = np.full((len(known_items), k), -1)
    for row, items, user_groups in zip(
        rankings, known_items.tolist(), matches.tolist(), strict=True
    ):
        ranking: list[int] = []
        inserted: set[int] = set()
        for item, group in zip(items, user_groups, strict=True):
            additions = [new_item for new_item in groups.get(group, ()) if new_item not in inserted]
            additions = additions[: max_new_count - len(inserted)]
            inserted.update(additions)
            ranking += [item, *additions] if item >= 0 else additions
        row[: len(ranking)] = ranking[:k]
    return rankings
