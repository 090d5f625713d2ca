"""PCA and whitening of item vectors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt64

from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.errors import require
from soda_jax.io.blocks import map_rows, release_mapped_pages, subsample_rows

_MAX_SAMPLE_SIZE = 2**17


class Whitening(NamedTuple):
    """An affine map that centers, rotates and scales vectors to a mean squared norm of 1.

    Raw text embeddings share a large mean component, which causes codebook collapse.
    """

    mean: Float[np.ndarray, " input_dim"]
    matrix: Float[np.ndarray, "input_dim dim"]

    @classmethod
    def fit(cls, vectors: Float[np.ndarray, "item input_dim"], config: VectorConfig) -> Whitening:
        """Fit up to `config.dim` components, scaled by `variance ** (-config.whitening / 2)`."""
        sample_indices = subsample_rows(find_distinct_rows(vectors), _MAX_SAMPLE_SIZE)
        sample = np.asarray(vectors[sample_indices], np.float32)
        release_mapped_pages(vectors)
        require(
            len(sample) > 1,
            "The tokenizer would collapse: every item has the same vector; "
            "provide at least 2 distinct vectors or texts.",
        )
        variances, eigenvectors = np.linalg.eigh(
            np.atleast_2d(np.cov(sample, rowvar=False, bias=True))
        )
        components = np.flatnonzero(variances > 1e-8 * variances[-1])[::-1][: config.dim]
        scales = variances[components] ** (-config.whitening / 2)
        scales /= np.sqrt(np.sum(variances[components] * scales**2))
        return cls(
            sample.mean(axis=0, dtype=np.float64),
            np.ascontiguousarray(eigenvectors[:, components] * scales),
        )

    def __call__(
        self, vectors: Float[np.ndarray, "item input_dim"]
    ) -> Float[np.ndarray, "item dim"]:
        # In float64, so that equal rows round to equal outputs for any BLAS summation order.
        return ((vectors - self.mean) @ self.matrix).astype(np.float32)


def compute_principal_components(
    vectors: Float[np.ndarray, "item input_dim"], dim: int
) -> Float[np.ndarray, "item dim"]:
    """Project onto `dim` principal components, unscaled and zero-padded if `dim` is too large."""
    centered = vectors - vectors.mean(axis=0, dtype=np.float64)
    projected = centered @ np.linalg.eigh(centered.T @ centered).eigenvectors[:, ::-1][:, :dim]
    return np.pad(projected, ((0, 0), (0, dim - projected.shape[1]))).astype(np.float32)


def find_distinct_rows(vectors: Float[np.ndarray, "item dim"]) -> Int[np.ndarray, " distinct"]:
    """Return the sorted indices of the first occurrence of every distinct vector.

    Fitting uses only these rows, so that thousands of items without content count as one.
    """
    return np.sort(np.unique(map_rows(_hash_rows, vectors), return_index=True)[1])


def _hash_rows(rows: Float[np.ndarray, "item dim"]) -> UInt64[np.ndarray, " item"]:
    """Hash the float32 bit pattern of every row to 64 bits."""
    bits = np.ascontiguousarray(rows, np.float32).view(np.uint32)
    factors = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64) | 1
    return np.einsum("id,d->i", bits ^ (bits >> 16), factors)
