"""Distributions over items that replace some of a log's events as training targets."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.batches import Batch


def draw_columns(
    weights: Float[np.ndarray, "row column"], rng: np.random.Generator
) -> Int[np.ndarray, " row"]:
    """Draw one column for each row, in proportion to its `weights`; 0 if those are all 0."""
    totals = np.cumsum(weights, axis=1)
    return (totals > rng.random((len(weights), 1)) * totals[:, -1:]).argmax(axis=1)


class SoftTargets(NamedTuple):
    rows: Int[np.ndarray, " event"]
    """For each element of the log's `events`, its row below, or -1 if it is its own target."""
    items: Int[np.ndarray, "row candidate"]
    probabilities: Float[np.ndarray, "row candidate"]

    def draw_items(self, rng: np.random.Generator) -> Int[np.ndarray, " row"]:
        return self.items[np.arange(len(self.items)), draw_columns(self.probabilities, rng)]

    def relabel_batch(
        self, draws: Int[np.ndarray, " row"], batch: Batch, events: Int[np.ndarray, "row target"]
    ) -> Batch:
        """Replace the targets, which are the log's `events`, with `draws` and their sources."""
        rows = self.rows[events]
        soft_mask, first_mask = rows[..., None] >= 0, np.arange(self.items.shape[1]) == 0
        return batch._replace(
            targets=np.where(rows >= 0, draws[rows], batch.targets),
            soft_items=np.where(soft_mask, self.items[rows], batch.targets[..., None]),
            soft_probabilities=np.where(soft_mask, self.probabilities[rows], first_mask),
        )
