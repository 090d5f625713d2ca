"""Sums over a user's targets, with little traffic between the devices that hold its rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Integer, Shaped


class Groups(NamedTuple):
    """Targets with equal keys. Only the groups that span rows are exchanged, in a small table.

    If more than `table_size` groups span rows, those with the largest keys count as one group in
    each row. That does not depend on the mesh.

    >>> keys, values = jnp.array([[7, 8, 8], [9, 7, 9]]), jnp.arange(6).reshape(2, 3)
    >>> Groups.from_keys(keys, keys > 0, 2).sum_within_groups(values).tolist()
    [[4, 3, 3], [8, 4, 8]]
    """

    first_slots: Int[Array, "row target"]
    """Of the group's first target in the row."""
    table_slots: Int[Array, "row target"]
    """`table_size` for a group that is not in the table."""
    table_size: int

    @classmethod
    def from_keys(
        cls, keys: Integer[Array, "row target"], mask: Bool[Array, "row target"], table_size: int
    ) -> Groups:
        first_slots = jnp.argmax((keys[..., None] == keys[:, None]) & mask[:, None], axis=-1)
        is_first = mask & (first_slots == jnp.arange(keys.shape[1]))
        padding = keys.dtype.type(jnp.iinfo(keys.dtype).max)
        ordered = jnp.sort(jnp.where(is_first, keys, padding), axis=None)
        indices = jnp.arange(len(ordered))
        is_second = indices - jnp.searchsorted(ordered, ordered) == 1
        table = jnp.sort(jnp.where(is_second, ordered, padding))[:table_size]
        slots = jnp.searchsorted(table, keys)
        is_in_table = mask & (table.at[slots].get(mode="clip") == keys)
        return cls(first_slots, jnp.where(is_in_table, slots, len(table)), len(table))

    def get_ids(self) -> Int[Array, "row target"]:
        row_count, target_count = self.first_slots.shape
        local_ids = jnp.arange(row_count)[:, None] * target_count + self.first_slots
        is_in_table = self.table_slots < self.table_size
        return jnp.where(is_in_table, self.table_slots, self.table_size + local_ids)

    def sum_within_groups(
        self, values: Shaped[Array, "row target *feature"]
    ) -> Shaped[Array, "row target *feature"]:
        """Return each target's group sum. A masked target adds to any group of its row."""

        def sum_within_row(row: Array, first_slots: Array) -> Array:
            return jax.ops.segment_sum(row, first_slots, len(row))[first_slots]

        table = jnp.zeros((self.table_size, *values.shape[2:]), values.dtype)
        table = table.at[self.table_slots].add(values, mode="drop")
        is_in_table = jnp.expand_dims(self.table_slots < self.table_size, range(2, values.ndim))
        row_sums = jax.vmap(sum_within_row)(values, self.first_slots)
        return jnp.where(is_in_table, table.at[self.table_slots].get(mode="clip"), row_sums)
