"""Measures how evenly a tokenizer uses its codes, and how much variance they explain."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from soda_jax.errors import require
from soda_jax.io.blocks import subsample_rows
from soda_jax.tokenization.semantic_ids import count_distinct_ids

_MAX_VARIANCE_SAMPLE = 2**17
_MIN_EFFECTIVE_USAGE = 0.25


class LevelHealth(NamedTuple):
    usage: float
    """The fraction of the level's codes that some item has."""
    entropy: float
    """Of the items' codes, in bits."""
    collisions: int
    """Items whose codes up to this level duplicate an earlier item's."""
    explained_variance: float
    """Of the item vectors, by a mean vector for each code up to this level, with no decoder."""
    effective_usage: float | None = None
    """`2 ** entropy` over the most codes that the items could use. Unlike `usage`, it is low if
    one code has most items and every other code a few."""
    max_items_per_code: int | None = None

    @property
    def is_collapsed(self) -> bool:
        return self.effective_usage is not None and self.effective_usage < _MIN_EFFECTIVE_USAGE


def measure_tokenizer_health(
    vectors: Float[np.ndarray, "item dim"], codes: Int[np.ndarray, "item level"], codebook_size: int
) -> list[LevelHealth]:
    item_count = len(codes)
    sample = subsample_rows(np.arange(item_count), _MAX_VARIANCE_SAMPLE)
    residuals = vectors[sample] - vectors[sample].mean(axis=0)
    variance = np.sum(residuals**2)
    prefixes = np.zeros(item_count, np.int64)
    levels = []
    for level_codes in codes.T:
        sample_codes = level_codes[sample]
        averaging_matrix = sparse.csr_array(
            (1 / np.bincount(sample_codes)[sample_codes], (sample_codes, np.arange(len(sample)))),
            (codebook_size, len(sample)),
        )
        residuals = residuals - (averaging_matrix @ residuals)[sample_codes]
        distinct, prefixes = np.unique(prefixes * codebook_size + level_codes, return_inverse=True)
        code_counts = np.bincount(level_codes)
        frequencies = code_counts[code_counts > 0] / item_count
        entropy = float(np.sum(frequencies * np.log2(1 / frequencies)))
        levels.append(
            LevelHealth(
                usage=len(frequencies) / codebook_size,
                entropy=entropy,
                collisions=item_count - len(distinct),
                explained_variance=float(1 - np.sum(residuals**2) / variance),
                effective_usage=2**entropy / min(codebook_size, item_count),
                max_items_per_code=int(code_counts.max()),
            )
        )
    return levels


def check_not_collapsed(codes: Int[np.ndarray, "distinct level"], codebook_size: int) -> None:
    """Check the codes of distinct vectors only, since equal ones collide under any tokenizer."""
    vector_count, levels = codes.shape
    remedy = "lower its learning rate, keep Pretraining.restart_every above 0, or use kmeans.gin."
    used_count = len(np.unique(codes[:, 0]))
    require(
        used_count >= max(2, min(codebook_size, vector_count) // 20),
        f"The tokenizer collapsed: {vector_count:,} distinct vectors use {used_count} of level 1's "
        f"{codebook_size} codes; {remedy}",
    )
    combination_count = count_distinct_ids(codes, codebook_size)
    require(
        combination_count >= min(codebook_size**levels, vector_count) // 10,
        f"The tokenizer collapsed: {vector_count:,} distinct vectors share {combination_count:,} "
        f"code combinations; {remedy}",
    )
