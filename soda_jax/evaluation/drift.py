"""Decides when updates no longer suffice, so that a run should be trained from nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from soda_jax.data.dataset import Dataset

_REFERENCE_SCORE_COUNT, _MIN_SCORE_RATIO = 3, 0.7
_MAX_NEW_ITEM_SHARE, _MAX_LOG_GROWTH = 0.3, 2


def find_drift(
    score: dict[str, Any] | None,
    earlier_scores: Sequence[float],
    dataset: Dataset,
    new_mask: Bool[np.ndarray, " event"],
    trained_counts: dict[str, int],
) -> list[str]:
    """Return the reasons to train from nothing.

    Args:
        score: The score from `assess_new_events`.
        earlier_scores: NDCG@10 on earlier periods, oldest first.
        dataset: All events.
        new_mask: The events of this update.
        trained_counts: The `Dataset.counts` of the first training.
    """
    reasons = []
    if score and earlier_scores:
        reference = np.mean(earlier_scores[:_REFERENCE_SCORE_COUNT])
        if score["ndcg@10"] + score["ndcg@10_margin"] < _MIN_SCORE_RATIO * reference:
            reasons.append(f"NDCG@10 has fallen from {reference:.4f} to {score['ndcg@10']:.4f}")
    new_item_mask = dataset.events[new_mask] >= trained_counts["items"]
    if score and new_item_mask.mean() > _MAX_NEW_ITEM_SHARE:
        reasons.append(
            f"{new_item_mask.mean():.0%} of the new events are of items that the tokenizer was not "
            "fitted on"
        )
    if (growth := len(dataset.events) / trained_counts["interactions"]) > _MAX_LOG_GROWTH:
        reasons.append(f"the log is {growth:.1f} times as long as the one that sized the model")
    return reasons
