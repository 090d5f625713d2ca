"""Full-ranking accuracy metrics, by item, and the diversity of a ranking."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Float, Int

from soda_jax.config.recipe import METRIC_CUTOFFS
from soda_jax.data.sequences import Sequences
from soda_jax.data.strings import Strings

_ENTROPY_CUTOFFS = 10, 20, 50


def compute_target_metrics(
    rankings: Int[np.ndarray, "target rank"], targets: Sequences
) -> dict[str, Float[np.ndarray, " target"]]:
    """Return the recall, NDCG, precision and reciprocal rank of each ranking of distinct items.

    >>> metrics = compute_target_metrics(np.array([[7, 8, 9]]), Sequences.from_lists([[9, 1]], "u"))
    >>> [metrics[name].item() for name in ("recall@5", "precision@5")]
    [0.5, 0.2]
    """
    max_cutoff = max(METRIC_CUTOFFS)
    hits = targets.contains(rankings[:, :max_cutoff])
    ranks = np.arange(1, max_cutoff + 1)
    discounts = 1 / np.log2(ranks + 1)
    metrics: dict[str, dict[int, np.ndarray]] = {
        name: {} for name in ("recall", "ndcg", "precision", "mrr")
    }
    for cutoff in METRIC_CUTOFFS:
        top = hits[:, :cutoff]
        ideal_gains = np.cumsum(discounts)[np.minimum(targets.lengths, cutoff) - 1]
        metrics["recall"][cutoff] = top.sum(axis=1) / targets.lengths
        metrics["ndcg"][cutoff] = top @ discounts[: top.shape[1]] / ideal_gains
        metrics["precision"][cutoff] = top.sum(axis=1) / cutoff
        metrics["mrr"][cutoff] = np.max(top / ranks[: top.shape[1]], axis=1, initial=0)
    return {
        f"{name}@{cutoff}": values
        for name, by_cutoff in metrics.items()
        for cutoff, values in by_cutoff.items()
    }


def compute_coverage(rankings: Int[np.ndarray, "target rank"], item_count: int) -> dict[str, float]:
    """Return the fraction of the catalogue that is in at least one ranking's top K.

    >>> compute_coverage(np.array([[0, 1], [1, -1]]), 8)["coverage@5"]
    0.25
    """
    return {
        f"coverage@{cutoff}": int(np.sum(np.unique(rankings[:, :cutoff]) >= 0)) / item_count
        for cutoff in METRIC_CUTOFFS
    }


def compute_category_entropy(
    rankings: Int[np.ndarray, "user rank"], categories: Sequence[str]
) -> dict[str, float]:
    """Return TIGER's Entropy@K: of the categories of a user's top K, in nats, averaged over users.

    Empty ranks and items without a category are ignored. With no categories, the result is empty.

    >>> round(compute_category_entropy(np.array([[0, 1, 2, -1]]), ["a", "b", ""])["entropy@10"], 3)
    0.693
    """
    names = Strings(categories).arrow
    indices = np.where(pc.equal(names, ""), -1, names.dictionary_encode().indices)
    entropies = {}
    for cutoff in _ENTROPY_CUTOFFS if np.any(indices >= 0) else ():
        if cutoff <= max(rankings.shape[1], _ENTROPY_CUTOFFS[0]):
            top = np.append(indices, np.int32(-1))[rankings[:, :cutoff]]
            users = np.nonzero(top >= 0)[0]
            pairs, counts = np.unique(users << 32 | top[top >= 0], return_counts=True)
            p = counts / np.bincount(users)[pairs >> 32]
            entropies[f"entropy@{cutoff}"] = float(np.sum(p * np.log(1 / p)) / len(top))
    return entropies
