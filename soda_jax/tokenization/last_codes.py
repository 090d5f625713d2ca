"""Makes IDs unique without a collision token, as LETTER does."""

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from soda_jax.tokenization.semantic_ids import append_collision_token


def assign_unique_last_codes(
    codes: Int[np.ndarray, "item level"],
    latents: Float[np.ndarray, "item latent"],
    codebooks: Float[np.ndarray, "level code latent"],
) -> Int[np.ndarray, "item level"]:
    """Reassign the last codes under each prefix with a collision, at minimum squared distance."""
    levels, size, _ = codebooks.shape
    ids = np.column_stack([append_collision_token(codes[:, :-1], size)[:, :-1], codes[:, -1]])
    keys = np.ravel_multi_index(tuple(ids.T), (size,) * levels)
    order = np.argsort(keys, kind="stable")
    prefixes = keys[order] // size
    for prefix in np.unique(prefixes[1:][np.diff(keys[order]) == 0]):
        group = order[slice(*np.searchsorted(prefixes, (prefix, prefix + 1)))]
        prefix_codewords = codebooks[np.arange(levels - 1), ids[group[0], :-1]]
        residuals = latents[group] - prefix_codewords.sum(axis=0)
        _, ids[group, -1] = linear_sum_assignment(cdist(residuals, codebooks[-1], "sqeuclidean"))
    return ids
