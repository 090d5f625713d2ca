"""K-means, and the codebook initialization and maintenance based on it.

It runs on the host's BLAS, on samples of bounded size. Compiling it would take longer.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from scipy import sparse

from soda_jax.kernels.bounded_assignment import assign_with_size_bounds
from soda_jax.kernels.host_random import create_host_rng
from soda_jax.kernels.reductions import normalize_l2

type _Points = Float[np.ndarray, "point dim"]
type _Codebook = Float[np.ndarray, "code dim"]
type _Codes = Int[np.ndarray, " point"]
type _AssignmentFunction = Callable[[_Points, _Codebook], _Codes]

SCORES_PER_BLOCK = 2**19
# With so few codes, a dense product takes less time than constructing a sparse matrix.
_MAX_DENSE_CODES = 16
_CLUSTERING_TRIAL_COUNT = _CLUSTERING_ITERATION_COUNT = 10


def compute_scores(points: _Points, codebook: _Codebook) -> Float[np.ndarray, "point code"]:
    """Return `(|point|^2 - |point - codeword|^2) / 2`."""
    scores = points @ codebook.T
    scores -= np.vecdot(codebook, codebook) / 2
    return scores


def _find_nearest_codes(points: _Points, codebook: _Codebook) -> _Codes:
    """Process blocks of points whose scores stay in the CPU's cache."""
    size = math.ceil(SCORES_PER_BLOCK / len(codebook))
    blocks = (points[start : start + size] for start in range(0, len(points), size))
    return np.concatenate([compute_scores(block, codebook).argmax(axis=1) for block in blocks])


def _assign_bounded_codes(
    size_ratios: tuple[float, float], points: _Points, codebook: _Codebook
) -> _Codes:
    """Bound cluster sizes to `size_ratios` times their mean, rounded outward."""
    min_size, max_size = (len(points) / len(codebook) * ratio for ratio in size_ratios)
    scores = compute_scores(points, codebook)
    return assign_with_size_bounds(scores, int(min_size), math.ceil(max_size))


def _sample_indices(
    weights: Float[np.ndarray, " point"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, " count"]:
    """Sample with replacement. Unlike `rng.choice`, accept `weights` that are all 0."""
    totals = weights.cumsum(dtype=np.float64)
    return totals[:-1].searchsorted(rng.random(count) * totals[-1], side="right")


def _initialize_centroids(
    points: _Points, cluster_count: int, rng: np.random.Generator
) -> _Codebook:
    """Run k-means++: sample in proportion to the squared distance to the nearest centroid."""
    centered = points - points.mean(axis=0)  # Limits cancellation in the distances.
    squared_norms, indices = np.vecdot(centered, centered), [rng.integers(len(points))]
    distances = np.full_like(squared_norms, np.inf)
    while len(indices) < cluster_count:
        products = centered @ centered[indices[-1]]
        distances = np.minimum(distances, squared_norms + squared_norms[indices[-1]] - 2 * products)
        indices.extend(_sample_indices(np.maximum(distances, 0), 1, rng))
    return points[indices]


def compute_centroids(points: _Points, codes: _Codes, defaults: _Codebook) -> _Codebook:
    """Return the mean of the points per code, or the row of `defaults` for an unused code."""
    point_count, code_count = len(points), len(defaults)
    if code_count <= _MAX_DENSE_CODES:
        membership = codes == np.arange(code_count)[:, None]
    else:
        entries = np.ones(point_count, bool), codes, np.arange(point_count + 1)
        membership = sparse.csc_array(entries, (code_count, point_count))
    counts = np.bincount(codes, minlength=code_count)[:, None]
    return np.divide(membership @ points, counts, out=defaults.copy(), where=counts > 0)


def _average_by_direction(points: _Points, seeds: _Codebook) -> _Codebook:
    """Assign points to `seeds` by cosine about their mean, and return each seed's centroid.

    In high dimensions points are nearly orthogonal, so the nearest seed by Euclidean distance is
    the one with the smallest norm. It takes most points, and the other clusters stay singletons.
    """
    mean = points.mean(axis=0)
    codes = ((points - mean) @ normalize_l2(seeds - mean).T).argmax(axis=1)
    return compute_centroids(points, codes, seeds)


def _fit_kmeans(
    points: _Points,
    cluster_count: int,
    rng: np.random.Generator,
    iteration_count: int,
    assign_points: _AssignmentFunction,
) -> _Codebook:
    centroids = _average_by_direction(points, _initialize_centroids(points, cluster_count, rng))
    for _ in range(iteration_count):
        previous_centroids = centroids
        centroids = compute_centroids(points, assign_points(points, centroids), centroids)
        if np.array_equal(centroids, previous_centroids):
            break
    return centroids


def cluster_codewords(
    codebooks: Float[Any, "level code dim"], key: PRNGKeyArray
) -> Int[np.ndarray, "level code"]:
    """Cluster codewords as LETTER does: the best of 10 constrained k-means runs of 10 iterations.

    256 codes form 10 clusters of size 10 to 60. Other codebook sizes use the same proportions, and
    small codebooks get fewer clusters, so that no cluster is a singleton.
    """
    rng, assign_points = create_host_rng(key), functools.partial(_assign_bounded_codes, (0.4, 2.34))

    def run_trial(points: _Points) -> tuple[float, _Codes]:
        count = max(min(10, len(points) // 6), 1)
        centroids = _fit_kmeans(points, count, rng, _CLUSTERING_ITERATION_COUNT, assign_points)
        clusters = assign_points(points, centroids)
        return np.sum((points - centroids[clusters]) ** 2), clusters

    def cluster_level(points: _Points) -> _Codes:
        trials = (run_trial(points) for _ in range(_CLUSTERING_TRIAL_COUNT))
        return min(trials, key=lambda trial: trial[0])[1]

    return np.array([cluster_level(points) for points in np.asarray(codebooks)], np.int32)


def fit_residual_kmeans(
    points: _Points,
    level_count: int,
    codebook_size: int,
    key: PRNGKeyArray,
    iteration_count: int = 25,
    balanced: bool = False,
) -> Float[np.ndarray, "level code dim"]:
    """Fit one codebook per level by k-means on the residuals of the previous levels.

    `balanced` bounds cluster sizes to between half and twice the mean size.

    >>> import jax
    >>> points = np.array([[0.0], [2.0], [100.0], [102.0]])
    >>> np.sort(fit_residual_kmeans(points, 2, 2, jax.random.key(0))[..., 0]).tolist()
    [[1.0, 101.0], [-1.0, 1.0]]
    """
    rng, codebooks = create_host_rng(key), []
    assign = functools.partial(_assign_bounded_codes, (0.5, 2)) if balanced else _find_nearest_codes
    for _ in range(level_count):
        codebooks.append(_fit_kmeans(points, codebook_size, rng, iteration_count, assign))
        points = points - codebooks[-1][_find_nearest_codes(points, codebooks[-1])]
    return np.stack(codebooks)


def find_residual_codes(
    points: _Points, codebooks: Float[np.ndarray, "level code dim"]
) -> Int[np.ndarray, "point level"]:
    """Return the codes of `quantize_residuals`, to rounding, without compiling it."""
    codes = []
    for codebook in codebooks:
        codes.append(_find_nearest_codes(points, codebook))
        points = points - codebook[codes[-1]]
    return np.stack(codes, axis=1, dtype=np.int32)


def fit_mean_codebooks(
    points: _Points, codes: Int[np.ndarray, "point level"], codebook_size: int
) -> Float[np.ndarray, "level code dim"]:
    """Fit codebooks to fixed `codes`: a codeword is the mean residual of its assigned points."""
    codebooks = np.zeros((codes.shape[1], codebook_size, points.shape[1]), points.dtype)
    for codebook, level_codes in zip(codebooks, codes.T, strict=True):
        codebook[:] = compute_centroids(points, level_codes, codebook)
        points = points - codebook[level_codes]
    return codebooks


def restart_dead_codes(
    points: _Points, codebooks: Float[Any, "level code dim"], key: PRNGKeyArray
) -> Float[np.ndarray, "level code dim"]:
    """Reseed unused codewords at residuals sampled in proportion to their squared error."""
    rng, restarted = create_host_rng(key), np.array(codebooks)
    for codebook in restarted:
        codes = _find_nearest_codes(points, codebook)
        dead_codes = np.setdiff1d(np.arange(len(codebook)), codes)
        if len(dead_codes):
            errors = np.sum((points - codebook[codes]) ** 2, axis=-1)
            codebook[dead_codes] = points[_sample_indices(errors, len(dead_codes), rng)]
            codebook[dead_codes] = _average_by_direction(points, codebook)[dead_codes]
            codes = _find_nearest_codes(points, codebook)
        points = points - codebook[codes]
    return restarted
