"""IDs that another system assigned, and that the dataset was prepared with."""

import dataclasses

import numpy as np
from flax import nnx
from jaxtyping import Int

from soda_jax.errors import SodaError
from soda_jax.tokenization.fixed_codes import FixedCodeConfig, FixedCodeTokenizer
from soda_jax.tokenization.tokenizer import TokenizerInputs


@dataclasses.dataclass(frozen=True)
class ImportedIdConfig(FixedCodeConfig):
    @classmethod
    def from_codes(
        cls, codes: Int[np.ndarray, "item level"], min_codebook_size: int
    ) -> ImportedIdConfig:
        """Size the codebook for the largest collision group, so that no code has to change."""
        _, group_sizes = np.unique(codes, axis=0, return_counts=True)
        size = max(int(codes.max()) + 1, int(group_sizes.max()), min_codebook_size)
        return cls(codes.shape[1], size)

    def build(self, vector_dim: int, rngs: nnx.Rngs) -> ImportedIdTokenizer:
        return ImportedIdTokenizer(self, vector_dim)

    def check_capacity(self, item_count: int) -> None:
        """Accept any length: distinct IDs need no collision token."""


class ImportedIdTokenizer(FixedCodeTokenizer):
    def assign_codes(self, inputs: TokenizerInputs) -> Int[np.ndarray, "item level"]:
        if inputs.imported_codes is None:
            raise SodaError("The data has no semantic IDs to import; prepare it with `ids`.")
        return np.asarray(inputs.imported_codes)
