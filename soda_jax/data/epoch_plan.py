"""The shuffled rows of one epoch, from which the batches of any of its steps can be built."""

import dataclasses
from collections.abc import Callable, Hashable

import jax
import numpy as np
from jaxtyping import Int

from soda_jax.data.batches import Batch, build_target_batch

type LocalRowSelector = Callable[[np.ndarray], np.ndarray]
"""Selects the rows of a global batch that this host builds; padding rows are filled with -1."""


@dataclasses.dataclass(frozen=True, eq=False)
class EpochPlan:
    """`rows` are split evenly into `batch_count` batches, of which the first `step_count` run."""

    rows: Int[np.ndarray, "row segment"]
    rows_per_batch: int
    batch_count: int
    step_count: int
    build_batch: Callable[[Int[np.ndarray, "row segment"]], Batch]
    layout: Hashable = None
    """On one dataset, plans with equal layouts build equal batches from equal rows."""

    def has_same_batches(self, other: EpochPlan) -> bool:
        names = "rows_per_batch", "batch_count", "step_count", "layout"
        return all(getattr(self, name) == getattr(other, name) for name in names) and (
            np.array_equal(self.rows, other.rows)
        )

    def build_steps(
        self, first_step: int, step_count: int, select_local_rows: LocalRowSelector = np.asarray
    ) -> Batch:
        """Return batches along axis 1, after the rows. Those past the epoch's end are all zero."""
        steps = np.arange(first_step, min(first_step + step_count, self.step_count))
        min_size, larger_count = divmod(len(self.rows), self.batch_count)
        starts = steps * min_size + np.minimum(steps, larger_count)
        offsets = np.arange(self.rows_per_batch)[:, None]
        rows = self.rows.take(starts + offsets, axis=0, mode="clip")
        rows[offsets >= min_size + (steps < larger_count)] = -1
        rows = select_local_rows(rows)

        def split_steps(array: np.ndarray) -> np.ndarray:
            padding = (0, 0), (0, step_count - len(steps)), *[(0, 0)] * (array.ndim - 1)
            return np.pad(array.reshape(len(rows), len(steps), *array.shape[1:]), padding)

        return jax.tree.map(split_steps, self.build_batch(rows.reshape(-1, rows.shape[2])))


def plan_item_epoch(
    items: Int[np.ndarray, " item"], batch_size: int, rng: np.random.Generator
) -> EpochPlan:
    """Plan one pass over `items` as targets without histories, for tokenizer pretraining."""
    rows, step_count = rng.permutation(items).astype(np.int32), -(-len(items) // batch_size)
    return EpochPlan(
        rows[:, None], min(batch_size, len(items)), step_count, step_count, _build_item_batch
    )


def _build_item_batch(items: Int[np.ndarray, "row 1"]) -> Batch:
    return build_target_batch(items.clip(0), items.astype(np.uint32), items >= 0)
