"""Item vectors from co-occurrence in the log, and smoothing of other vectors by it."""

import numpy as np
from jaxtyping import Float
from scipy import sparse

from soda_jax.data.sequences import Sequences
from soda_jax.data.transitions import (
    FORWARD_GAPS,
    compute_transition_scores,
    iterate_transition_counts,
)
from soda_jax.kernels.reductions import normalize_l2

_SYMMETRIC_GAPS = (*(-gap for gap in FORWARD_GAPS), *FORWARD_GAPS)
_POWER_ITERATIONS = 6


def average_unit_vectors(
    unit_vectors: Float[np.ndarray, "item dim"], other_vectors: Float[np.ndarray, "item dim"]
) -> Float[np.ndarray, "item dim"]:
    """Return the unit vector that bisects the angle between each pair of rows."""
    sums = unit_vectors + normalize_l2(other_vectors)
    # In a small set of centred vectors, the others can sum to an item's exact opposite.
    return np.where(np.vecdot(sums, sums)[:, None] < 1e-6, unit_vectors, normalize_l2(sums))


def smooth_item_vectors(
    unit_vectors: Float[np.ndarray, "item dim"], log: Sequences
) -> Float[np.ndarray, "item dim"]:
    """Average each item's vector with the weighted sum of those that co-occur with it."""
    smoothed, end = np.empty_like(unit_vectors), 0
    for counts in iterate_transition_counts(
        log, len(unit_vectors), gaps=_SYMMETRIC_GAPS, within_baskets=True
    ):
        rows = slice(end, end := end + counts.shape[0])
        smoothed[rows] = average_unit_vectors(unit_vectors[rows], counts @ unit_vectors)
    return smoothed


def sum_cooccurring_vectors(
    unit_vectors: Float[np.ndarray, "item dim"], log: Sequences, first_item: int
) -> Float[np.ndarray, "new dim"]:
    """Return the sums of `smooth_item_vectors` for the items from `first_item` on."""
    users, items = log.flatten_events()
    blocks = iterate_transition_counts(
        log[np.unique(users[items >= first_item])],
        len(unit_vectors),
        gaps=_SYMMETRIC_GAPS,
        within_baskets=True,
    )
    counts = sparse.vstack(list(blocks), "csr")[first_item:]
    columns = np.unique(counts.indices)
    return counts[:, columns] @ unit_vectors[columns].astype(np.float32)


def compute_cooccurrence_vectors(
    log: Sequences, item_count: int, dim: int, rng: np.random.Generator
) -> Float[np.ndarray, "item dim"]:
    """Return the leading eigenvectors of the degree-normalized co-occurrence matrix.

    Rows have unit norm, except those of items without events, which are zero.
    """
    counts = compute_transition_scores(log, item_count, within_baskets=True)
    counts += counts.T
    degrees = counts.sum(axis=1)
    scale = sparse.diags_array((degrees + degrees.mean()) ** -0.5)
    adjacency = scale @ counts @ scale
    vectors = rng.standard_normal((item_count, min(dim, item_count)), np.float32)
    vectors *= (degrees > 0)[:, None]
    for _ in range(_POWER_ITERATIONS):  # Adding the identity keeps negative eigenvalues small.
        vectors = np.linalg.qr(vectors + 2 * (adjacency @ vectors))[0]
    return normalize_l2(adjacency @ vectors)
