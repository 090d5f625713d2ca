"""Locality-sensitive hashing: each bit of a code is the side of one random hyperplane."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from soda_jax.errors import require
from soda_jax.tokenization.fixed_codes import FixedCodeConfig, FixedCodeTokenizer


@dataclasses.dataclass(frozen=True)
class LshConfig(FixedCodeConfig):
    seed: int = 0
    """Of the hyperplanes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.codebook_size.bit_count() == 1,
            f"LSH cannot fill codebook_size={self.codebook_size}; set it to a power of 2.",
        )

    def build(self, vector_dim: int, rngs: nnx.Rngs) -> LshTokenizer:
        return LshTokenizer(self, vector_dim)


class LshTokenizer(FixedCodeTokenizer):
    config: LshConfig

    def encode(self, vectors: Float[Array, "item dim"]) -> Int[Array, "item level"]:
        levels, bit_count = self.config.levels, self.config.codebook_size.bit_length() - 1
        rng = np.random.default_rng(self.config.seed)
        normals = rng.standard_normal((vectors.shape[1], levels * bit_count))
        bits = jnp.matmul(vectors, normals, precision="highest") > 0
        return jnp.sum(bits.reshape(len(bits), levels, -1) * 2 ** jnp.arange(bit_count), axis=-1)
