"""Random IDs: TIGER's ablation in which codes say nothing about an item."""

import dataclasses

import numpy as np
from flax import nnx
from jaxtyping import Int

from soda_jax.tokenization.fixed_codes import FixedCodeConfig, FixedCodeTokenizer
from soda_jax.tokenization.tokenizer import TokenizerInputs


@dataclasses.dataclass(frozen=True)
class RandomIdConfig(FixedCodeConfig):
    def build(self, vector_dim: int, rngs: nnx.Rngs) -> RandomIdTokenizer:
        return RandomIdTokenizer(self, vector_dim)


class RandomIdTokenizer(FixedCodeTokenizer):
    def assign_codes(self, inputs: TokenizerInputs) -> Int[np.ndarray, "item level"]:
        rng, shape = np.random.default_rng(inputs.seed), (len(inputs.vectors), self.config.levels)
        return rng.integers(self.config.codebook_size, size=shape, dtype=np.int32)
