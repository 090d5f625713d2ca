"""Residual k-means with a limit on the points that share their codes, for any number of codes."""

import math

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from soda_jax.kernels.host_random import create_host_rng
from soda_jax.kernels.kmeans import SCORES_PER_BLOCK, compute_centroids, compute_scores

type _Points = Float[np.ndarray, "point dim"]
type _Codebook = Float[np.ndarray, "code dim"]
type _Codes = Int[np.ndarray, " point"]

MEAN_FILL = 0.75
"""The fraction of the capacity that leaves most points their nearest codeword."""
_MAX_PREFIX_FILL = 0.875
_ITERATION_COUNT, _MAX_PROPOSAL_ROUNDS = 10, 8


def _rank_within_groups(sorted_groups: Int[np.ndarray, " point"]) -> Int[np.ndarray, " point"]:
    return np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)


def _subtract_codewords(
    points: _Points, codebooks: Float[np.ndarray, "level code dim"], codes: np.ndarray
) -> _Points:
    return points - sum(codebooks[level, column] for level, column in enumerate(codes.T))


def _assign_level(
    points: _Points,
    codebooks: Float[np.ndarray, "level code dim"],
    prefixes: Int[np.ndarray, "point earlier_level"],
    capacity: int,
) -> _Codes:
    """Assign the codes that follow `prefixes`, each to at most `capacity` points of a prefix.

    In each round, a point proposes its nearest code with a vacancy, which accepts the nearest
    proposers. Equal points would take a round per code, so the last take any vacancy.
    """
    codebook, code_count = codebooks[prefixes.shape[1]], codebooks.shape[1]
    keys = prefixes @ code_count ** np.arange(prefixes.shape[1])
    _, parents, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    capacity = max(capacity, math.ceil(sizes.max() / code_count))
    # Row 0 is shared by the prefixes that cannot reach the capacity.
    rows = (np.cumsum(sizes > capacity) * (sizes > capacity))[parents]
    vacancies = np.full((rows.max() + 1, code_count), capacity)
    vacancies[0] = len(points)

    def propose_codes(block: Int[np.ndarray, " block"]) -> tuple[_Codes, np.ndarray]:
        residuals = _subtract_codewords(points[block], codebooks, prefixes[block])
        scores = compute_scores(residuals, codebook)
        np.putmask(scores, full_mask[rows[block]], -np.inf)
        return scores.argmax(axis=1), np.vecdot(residuals, residuals) / 2 - scores.max(axis=1)

    codes, pending = np.zeros(len(points), np.int32), np.arange(len(points))
    for _ in range(_MAX_PROPOSAL_ROUNDS):
        full_mask = vacancies == 0
        blocks = np.array_split(pending, math.ceil(len(pending) * code_count / SCORES_PER_BLOCK))
        codes[pending], distances = map(
            np.concatenate, zip(*map(propose_codes, blocks), strict=True)
        )
        cells = rows[pending] * code_count + codes[pending]
        order = np.lexsort([distances, cells])
        pending, cells = pending[order], cells[order]
        accepted_mask = _rank_within_groups(cells) < vacancies.flat[cells]
        np.subtract.at(vacancies.ravel(), cells[accepted_mask], 1)
        if not len(pending := pending[~accepted_mask]):
            return codes
    ends = np.cumsum(vacancies)
    first_vacancies = (ends - vacancies.ravel())[rows[pending] * code_count]
    indices = first_vacancies + _rank_within_groups(rows[pending])
    codes[pending] = np.searchsorted(ends, indices, side="right") % code_count
    return codes


def find_bounded_codes(
    points: _Points, codebooks: Float[np.ndarray, "level code dim"], max_group_size: int
) -> Int[np.ndarray, "point level"]:
    """Quantize so that at most `max_group_size` points have the same codes, if they all fit.

    >>> points, codebooks = np.array([[0.0], [1.0], [2.0]]), np.array([[[0.0], [9.0]]])
    >>> find_bounded_codes(points, codebooks, 2).tolist()
    [[0], [0], [1]]
    """
    level_count, code_count, _ = codebooks.shape
    codes = np.zeros((len(points), level_count), np.int32)
    for level in range(level_count):
        capacity = max_group_size * code_count ** (level_count - 1 - level)
        if level < level_count - 1:  # A full prefix would leave its points no choice.
            capacity = int(capacity * _MAX_PREFIX_FILL)
        capacity = min(capacity, len(points))
        codes[:, level] = _assign_level(points, codebooks, codes[:, :level], capacity)
    return codes


def fit_balanced_kmeans(
    points: _Points, level_count: int, codebook_size: int, key: PRNGKeyArray
) -> Float[np.ndarray, "level code dim"]:
    """Fit each level to the residuals, with no cluster above the mean size over `MEAN_FILL`."""
    rng, codebooks = create_host_rng(key), []
    capacity = math.ceil(len(points) / codebook_size / MEAN_FILL)
    for _ in range(level_count):
        codebook = points[np.resize(rng.permutation(len(points)), codebook_size)]
        for _ in range(_ITERATION_COUNT):
            codes = find_bounded_codes(points, codebook[None], capacity)[:, 0]
            codebook = compute_centroids(points, codes, codebook)
        codebooks.append(codebook)
        points = points - codebook[codes]
    return np.stack(codebooks)
