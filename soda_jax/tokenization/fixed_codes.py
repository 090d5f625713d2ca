"""The base of tokenizers whose codes are not learned."""

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Int, PRNGKeyArray

from soda_jax.errors import require_positive
from soda_jax.io.blocks import subsample_rows
from soda_jax.kernels.kmeans import fit_mean_codebooks
from soda_jax.tokenization.residual_quantizer import ResidualQuantizer
from soda_jax.tokenization.semantic_ids import check_id_capacity, count_distinct_ids
from soda_jax.tokenization.tokenizer import TokenizerConfig, TokenizerInputs

_MAX_AVERAGED_ITEMS = 2**20


@dataclasses.dataclass(frozen=True)
class FixedCodeConfig(TokenizerConfig):
    levels: int = 4
    codebook_size: int = 256

    is_trainable: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "levels", "codebook_size")

    def check_capacity(self, item_count: int) -> None:
        check_id_capacity(item_count, self.levels, self.codebook_size, collision_token=True)


class FixedCodeTokenizer(ResidualQuantizer):
    """Each codeword is the mean residual of its items, so that SODA's loss still applies."""

    config: FixedCodeConfig

    def __init__(self, config: FixedCodeConfig, vector_dim: int):
        super().__init__(config, config.levels, vector_dim)

    def fit(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        codes = self.assign_codes(inputs)
        items = subsample_rows(np.arange(len(codes)), _MAX_AVERAGED_ITEMS)
        self._set_codebooks(
            fit_mean_codebooks(inputs.vectors[items], codes[items], self.config.codebook_size)
        )

    def resolve_collisions(
        self, codes: Int[np.ndarray, "item level"], inputs: TokenizerInputs
    ) -> Int[np.ndarray, "item id_level"]:
        """Append the collision token only if some items share their codes."""
        if count_distinct_ids(codes, self.config.codebook_size) == len(codes):
            return codes
        return super().resolve_collisions(codes, inputs)
