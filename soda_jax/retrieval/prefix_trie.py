"""The trie of semantic IDs, as flat arrays whose size is linear in the items."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from soda_jax.data.sequences import Sequences, enumerate_groups


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


@struct.dataclass
class TrieArrays:
    """The part of a trie that search reads on the devices.

    Each level's nodes are indexed in ID order, so siblings are contiguous. Arrays are padded to
    the item count and `branching` is rounded up, so that new IDs seldom change a shape.
    """

    first_child: Int[Array | np.ndarray, "level node+1"]
    """By parent; level 0 has only the root. A parent's children end where the next's start."""
    codes: Int[Array | np.ndarray, "level node"]
    items: Int[Array | np.ndarray, " node"]
    """The item at each leaf."""
    branching: tuple[int, ...] = struct.field(pytree_node=False)
    """An upper bound on a node's children, by level."""
    item_mask: Bool[Array | np.ndarray, " node"]
    """Whether each item, or each of `members`, is eligible. Restricting a trie changes no shape."""
    node_mask: Bool[Array | np.ndarray, "level node"]
    """Whether a node leads to an eligible item."""
    members: Int[Array | np.ndarray, " node"] | None = None
    """For a trie over a subset of the items: those, sorted."""

    def contains_items(self, items: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
        if self.members is None:
            return jnp.take(self.item_mask, items, mode="clip")
        columns = jnp.searchsorted(jnp.asarray(self.members), items)
        member_mask = jnp.take(self.members, columns, mode="clip") == items
        return member_mask & jnp.take(self.item_mask, columns, mode="clip")


@dataclasses.dataclass(frozen=True)
class PrefixTrie:
    """A trie, with the host-side tables that excluding items requires."""

    arrays: TrieArrays
    item_nodes: Int[np.ndarray, "level item"]
    leaf_counts: Int[np.ndarray, "level node"]
    """Of eligible items."""

    @classmethod
    def from_ids(
        cls, ids: Int[np.ndarray, "item level"], members: Int[np.ndarray, " member"] | None = None
    ) -> PrefixTrie:
        """Index all items, or only the sorted `members`."""
        ids = ids if members is None else ids[members]
        ids = ids.astype(np.min_scalar_type(ids.max()))  # Narrow types get NumPy's radix sort.
        capacity, levels = ids.shape
        items = np.lexsort(ids.T[::-1]).astype(np.int32)
        first_child = np.zeros((levels, capacity + 1), np.int32)
        codes, item_nodes, leaf_counts = (np.zeros((levels, capacity), np.int32) for _ in range(3))
        node_start_mask, nodes = np.arange(len(ids)) == 0, np.zeros(len(ids), np.int32)
        for level in range(levels):
            sorted_codes = ids[items, level]
            node_start_mask[1:] |= sorted_codes[1:] != sorted_codes[:-1]
            child_counts = np.bincount(nodes[node_start_mask], minlength=capacity)
            first_child[level, 1:] = np.cumsum(child_counts)
            codes[level, : node_start_mask.sum()] = sorted_codes[node_start_mask]
            item_nodes[level, items] = nodes = np.cumsum(node_start_mask, dtype=np.int32) - 1
            leaf_counts[level] = np.bincount(nodes, minlength=capacity)
        branching = tuple(round_up_to_power_of_two(int(np.diff(row).max())) for row in first_child)
        if members is not None:
            members = members.astype(np.int32)
            items = members[items]
        masks = np.ones(capacity, bool), leaf_counts > 0
        arrays = TrieArrays(first_child, codes, items, branching, *masks, members)
        return cls(arrays, item_nodes, leaf_counts)

    def restrict_items(self, mask: Bool[np.ndarray, " item"]) -> PrefixTrie:
        """Return a trie in which only the items in `mask` remain eligible."""
        members, first_child = self.arrays.members, np.asarray(self.arrays.first_child)
        item_mask = (mask if members is None else mask[members]) & np.asarray(self.arrays.item_mask)
        node_mask = np.zeros(self.item_nodes.shape, bool)
        leaf_counts = np.zeros(self.item_nodes.shape, np.int32)
        node_mask[-1][self.item_nodes[-1].take(np.flatnonzero(item_mask)).astype(np.intp)] = True
        leaf_counts[-1], leaves = node_mask[-1], np.flatnonzero(node_mask[-1])
        earlier_counts = None  # Of the eligible leaves before each node of a level, and its end.
        for level in reversed(range(len(first_child) - 1)):
            node_count = first_child[level, -1]
            children = first_child[level + 1, : node_count + 1]
            earlier_counts = (
                leaves.searchsorted(children)
                if earlier_counts is None
                else earlier_counts[children]
            )
            leaf_counts[level, :node_count] = np.diff(earlier_counts)
            node_mask[level, :node_count] = leaf_counts[level, :node_count] > 0
        arrays = dataclasses.replace(self.arrays, item_mask=item_mask, node_mask=node_mask)
        return PrefixTrie(arrays, self.item_nodes, leaf_counts)

    def find_items(
        self, items: Int[np.ndarray, " item"]
    ) -> tuple[Int[np.ndarray, " item"], Bool[np.ndarray, " item"]]:
        """Return each item's column of `item_nodes`, and whether the item is eligible."""
        item_mask = np.asarray(self.arrays.item_mask)
        if self.arrays.members is None:
            return items, item_mask[items]
        members = np.asarray(self.arrays.members)
        columns = np.searchsorted(members, items.astype(np.int32)).clip(max=len(members) - 1)
        return columns, (members[columns] == items) & item_mask[columns]

    def find_fully_excluded_nodes(
        self, excluded_items: Sequences, slot_count: int
    ) -> Int[np.ndarray, "user level slot"]:
        """Return the nodes whose leaves are all excluded for a user, padded with -1.

        With these masked, every beam leads to an eligible item, so excluded ones displace none.
        """
        levels, capacity = self.item_nodes.shape
        owners, items = excluded_items.find_distinct_pairs()
        columns, member_mask = self.find_items(items)
        owners, columns = owners[member_mask], columns[member_mask]
        masked_nodes = np.full((len(excluded_items), levels, slot_count), -1, np.int32)
        for level in range(levels):
            pairs, excluded_counts = np.unique(
                owners * capacity + self.item_nodes[level, columns], return_counts=True
            )
            users, nodes = np.divmod(pairs, capacity)
            full_mask = excluded_counts == self.leaf_counts[level, nodes]
            users, nodes = users[full_mask], nodes[full_mask]
            masked_nodes[users, level, enumerate_groups(np.bincount(users))[1]] = nodes
        return masked_nodes
