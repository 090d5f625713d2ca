"""Cluster assignment with size bounds, for constrained k-means on the host."""

import numpy as np
from jaxtyping import Float, Int


def assign_with_size_bounds(
    scores: Float[np.ndarray, "point cluster"], min_size: int, max_size: int
) -> Int[np.ndarray, " point"]:
    """Assign points by argmax, then make the cheapest moves that satisfy the cluster size bounds.

    An iteration brings one cluster to its bound and freezes it, which guarantees termination. The
    method is greedy; a minimum-cost flow would be exact.

    >>> assign_with_size_bounds(np.array([[9.0, 0.0], [2.0, 1.0], [5.0, 0.0]]), 1, 2).tolist()
    [0, 1, 0]
    """
    cluster_count = scores.shape[1]
    codes, frozen_mask = scores.argmax(axis=1), np.zeros(cluster_count, bool)
    while (sizes := np.bincount(codes, minlength=cluster_count)).max() > max_size:
        cluster = sizes.argmax()
        frozen_mask[cluster], members = True, np.flatnonzero(codes == cluster)
        alternative_scores = np.where(frozen_mask, -np.inf, scores[members])
        negated_margins = alternative_scores.max(axis=1) - scores[members, cluster]
        moved = np.argsort(negated_margins, kind="stable")[max_size:]
        codes[members[moved]] = alternative_scores[moved].argmax(axis=1)

    frozen_mask[:] = False
    while (sizes := np.bincount(codes, minlength=cluster_count)).min() < min_size:
        cluster = sizes.argmin()
        frozen_mask[cluster] = True
        donors = np.flatnonzero(~frozen_mask[codes])
        costs = scores[donors, codes[donors]] - scores[donors, cluster]
        codes[donors[np.argsort(costs, kind="stable")[: min_size - sizes[cluster]]]] = cluster
    return codes
