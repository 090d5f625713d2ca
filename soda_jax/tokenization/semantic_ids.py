"""Host-side operations on tables of semantic IDs: capacity, groups, lookup and collisions."""

import numpy as np
from jaxtyping import Array, Int

from soda_jax.errors import require

_MAX_COMBINATIONS = 2**62


def check_id_capacity(
    item_count: int, levels: int, codebook_size: int, collision_token: bool
) -> None:
    sizes = f"levels={levels} and codebook_size={codebook_size}"
    require(
        codebook_size**levels < _MAX_COMBINATIONS,
        f"The tokenizer's {sizes} exceed the limit of 2^62 code combinations; lower either.",
    )
    require(
        levels + collision_token > 1,
        "One code cannot make an ID; raise RqVaeConfig.levels or keep its collision_token.",
    )
    require(
        item_count <= codebook_size ** (levels + collision_token),
        f"{item_count:,} items do not fit the tokenizer's {sizes}; raise either.",
    )


def count_distinct_ids(ids: Int[np.ndarray, "item level"], codebook_size: int) -> int:
    """Count distinct rows by 64-bit keys, which are hashes only for IDs too long to fit.

    >>> count_distinct_ids(np.array([[3, 1], [0, 2], [0, 2]]), 4)
    2
    """
    keys = np.zeros(len(ids), np.uint64)
    for codes in ids.T:
        keys = keys * np.uint64(codebook_size | 1) + codes.astype(np.uint64)
    return 1 + int(np.count_nonzero(np.diff(np.sort(keys))))


def split_groups(
    ids: Int[np.ndarray, "item level"], group_count: int
) -> list[Int[np.ndarray, "item step"]]:
    """Split IDs whose groups are interleaved, which keeps their codes ordered coarse to fine.

    >>> [group.tolist() for group in split_groups(np.array([[1, 2, 3, 4]]), 2)]
    [[[1, 3]], [[2, 4]]]
    """
    return [ids[:, group::group_count] for group in range(group_count)]


def interleave_groups[Values: (Array, np.ndarray)](groups: Values) -> Values:
    """Invert `split_groups`, from `[group, item, step, ...]` to `[item, level, ...]`."""
    _, item_count, _, *other_axes = groups.shape
    return groups.swapaxes(0, 1).swapaxes(1, 2).reshape(item_count, -1, *other_axes)


def check_id_groups(ids: Int[np.ndarray, "item level"], group_count: int) -> None:
    """Require that each group identifies the item, if it is searched with a trie of its own."""
    if 1 < group_count < ids.shape[1]:
        groups, size = split_groups(ids, group_count), int(ids.max()) + 1
        require(
            all(count_distinct_ids(group, size) == len(ids) for group in groups),
            f"The backbone decodes {group_count} ID sets, but items share their ID in one; use a "
            f"ProductQuantizerConfig with groups={group_count} and collision_token=True.",
        )


def find_rows(
    table: Int[np.ndarray, "row level"], queries: Int[np.ndarray, "*batch level"]
) -> Int[np.ndarray, "*batch"]:
    """Return the index of the first row of `table` that equals each query, or -1.

    >>> find_rows(np.array([[3, 1], [0, 2], [0, 2]]), np.array([[0, 2], [1, 3]])).tolist()
    [1, -1]
    """
    row_keys, query_keys = (
        np.ascontiguousarray(array, np.int32).view(f"V{4 * table.shape[1]}")[..., 0]
        for array in (table, queries)
    )
    order = np.argsort(row_keys, kind="stable")
    indices = order[np.searchsorted(row_keys[order], query_keys).clip(max=len(row_keys) - 1)]
    return np.where(row_keys[indices] == query_keys, indices, -1)


def allocate_free_ids(
    used_ids: Int[np.ndarray, "item level"],
    preferred_ids: Int[np.ndarray, "new level"],
    codebook_size: int,
) -> Int[np.ndarray, "new level"]:
    """Give each new item, in order, the first free ID at or after its preferred one.

    >>> allocate_free_ids(np.array([[0, 0], [1, 1]]), np.array([[0, 0], [0, 0]]), 2).tolist()
    [[0, 1], [1, 0]]
    """
    id_length = used_ids.shape[1]
    capacity = codebook_size**id_length
    require(
        len(used_ids) + len(preferred_ids) <= capacity,
        f"Cannot assign {len(preferred_ids):,} new semantic IDs: {len(used_ids):,} of "
        f"{capacity:,} are in use (codebook_size={codebook_size}, id_length={id_length}). "
        "Retrain with a larger codebook_size or more levels.",
    )
    strides = codebook_size ** np.arange(id_length, dtype=object)[::-1]
    strides = strides.astype(np.int64 if capacity < 2**63 else object)
    used_keys, keys = set((used_ids @ strides).tolist()), []
    last_probes: dict[int, int] = {}
    for start in (preferred_ids @ strides).tolist():
        key = last_probes.get(start, start)
        while key in used_keys:
            key = (key + 1) % capacity
        used_keys.add(key)
        keys.append(key)
        last_probes[start] = key
    return (np.array(keys, strides.dtype)[:, None] // strides % codebook_size).astype(np.int32)


def append_collision_token(
    codes: Int[np.ndarray, "item level"], codebook_size: int
) -> Int[np.ndarray, "item level+1"]:
    """Append a code that enumerates, in item order, the items that share their codes.

    A group of more than `codebook_size` items overflows into the next unused code combinations,
    so IDs keep their length and no other item's ID changes.

    >>> append_collision_token(np.array([[0, 0], [0, 1], [0, 0], [0, 0]]), 2).tolist()
    [[0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]]
    """
    levels = codes.shape[1]
    require(
        codebook_size**levels < _MAX_COMBINATIONS,
        f"IDs of {levels} codes with codebook_size={codebook_size} are too long for a collision "
        "token; use shorter IDs, or distinct ones.",
    )
    shape = (codebook_size,) * levels
    keys = np.ravel_multi_index(tuple(codes.T), shape)
    order = np.argsort(keys, kind="stable")
    used_keys, groups, sizes = np.unique(keys[order], return_inverse=True, return_counts=True)
    group_ranks = np.arange(len(codes)) - (np.cumsum(sizes) - sizes)[groups]
    assigned_keys, tokens = used_keys[groups], group_ranks % codebook_size

    overflow_mask = group_ranks >= codebook_size
    if overflow_mask.any():
        # In ranks among the unused keys, each overflow block takes the next that is free.
        block_start_mask = overflow_mask & (tokens == 0)
        unused_count = codebook_size**levels - len(used_keys)
        unused_before = used_keys - np.arange(len(used_keys))
        blocks = np.arange(block_start_mask.sum())
        require(
            len(blocks) <= unused_count,
            f"Too many items share their codes for levels={levels} and "
            f"codebook_size={codebook_size}; raise either.",
        )
        ranks = np.maximum.accumulate(unused_before[groups[block_start_mask]] - blocks) + blocks
        ranks = np.minimum(ranks, unused_count - len(blocks) + blocks)
        block_keys = ranks + np.searchsorted(unused_before, ranks, side="right")
        assigned_keys[overflow_mask] = block_keys[np.cumsum(block_start_mask)[overflow_mask] - 1]

    ids = np.empty((len(codes), levels + 1), np.int32)
    ids[order] = np.stack([*np.unravel_index(assigned_keys, shape), tokens], axis=1)
    return ids
