"""The residual-quantized autoencoder of TIGER."""

import dataclasses
import math
from typing import Self

from flax import nnx
from jaxtyping import Array, Float

from soda_jax.errors import require, require_positive
from soda_jax.kernels.balanced_kmeans import MEAN_FILL
from soda_jax.layers.dense import Mlp
from soda_jax.runtime.precision import check_precision
from soda_jax.tokenization.kmeans import KMeansTokenizer
from soda_jax.tokenization.semantic_ids import check_id_capacity
from soda_jax.tokenization.tokenizer import TokenizerConfig

_COMBINATIONS_PER_ITEM = 2
_MIN_CODEBOOK_SIZE = 8
# Reductions over logits vectorize at multiples of this; see kernels/reductions.py.
_CODEBOOK_MULTIPLE = 32


@dataclasses.dataclass(frozen=True)
class RqVaeConfig(TokenizerConfig):
    """The defaults are TIGER's published sizes."""

    layers: tuple[int, ...] = (512, 256, 128, 32)
    """The encoder's widths, ending in the latent's. With none, this builds residual k-means."""
    levels: int = 3
    codebook_size: int = 256
    collision_token: bool = True
    """If false, items that share their other codes are assigned distinct last-level codes."""
    balanced_start: bool = False
    """Initializes the codebooks by constrained k-means."""
    sinkhorn_epsilon: float = 0.0
    """Above 0, training balances the last level's codes over each batch."""
    precision: str = "auto"
    """Of the operands of matrix products in training. IDs are assigned in float32."""
    max_siblings: int = dataclasses.field(default=0, metadata={"digest_omits": 0})
    """Above 0, k-means is balanced so that at most this many items share their codes."""

    def __post_init__(self) -> None:
        require_positive(self, "levels", "codebook_size")
        check_precision(self.precision)
        require(
            isinstance(self.layers, tuple)
            and all(isinstance(width, int) and width > 0 for width in self.layers),
            f"RqVaeConfig.layers is {self.layers!r}; "
            "give widths in parentheses, such as (256, 32).",
        )
        require(
            self.collision_token or not self.max_siblings,
            "RqVaeConfig.max_siblings needs the collision_token; keep that, or set it to 0.",
        )

    def build(self, vector_dim: int, rngs: nnx.Rngs) -> KMeansTokenizer:
        return RqVae(self, vector_dim, rngs) if self.layers else KMeansTokenizer(self, vector_dim)

    def shrink_to_catalogue(self, item_count: int) -> Self:
        """Minimize the levels, from 2, and then the codebook size, subject to enough capacity."""
        if self.max_siblings:
            return self._shrink_to_groups(item_count / (MEAN_FILL * self.max_siblings))
        min_combinations, levels = _COMBINATIONS_PER_ITEM * item_count, min(2, self.levels)
        while levels < self.levels and self.codebook_size**levels < min_combinations:
            levels += 1
        size = max(2 ** math.ceil(math.log2(min_combinations) / levels), _MIN_CODEBOOK_SIZE)
        return dataclasses.replace(self, levels=levels, codebook_size=min(size, self.codebook_size))

    def _shrink_to_groups(self, group_count: float) -> Self:
        levels = 1
        while levels < self.levels and self.codebook_size**levels < group_count:
            levels += 1
        # The collision token has to fit the codebook too.
        size = max(group_count ** (1 / levels), self.max_siblings)
        size = math.ceil(size / _CODEBOOK_MULTIPLE) * _CODEBOOK_MULTIPLE
        return dataclasses.replace(self, levels=levels, codebook_size=min(size, self.codebook_size))

    def check_capacity(self, item_count: int) -> None:
        check_id_capacity(item_count, self.levels, self.codebook_size, self.collision_token)


class RqVae(KMeansTokenizer):
    """Residual k-means in the latent space of an autoencoder, which losses then train."""

    def __init__(self, config: RqVaeConfig, vector_dim: int, rngs: nnx.Rngs):
        widths = (vector_dim, *config.layers)
        super().__init__(config, widths[-1])
        self.encoder = Mlp(widths, rngs)
        self.decoder = Mlp(widths[::-1], rngs)

    def compute_latents(self, vectors: Float[Array, "item dim"]) -> Float[Array, "item latent"]:
        return self.encoder(vectors)

    def compute_training_latents(
        self, vectors: Float[Array, "item dim"]
    ) -> Float[Array, "item latent"]:
        return self.encoder(vectors, self.config.precision)

    def reconstruct(self, latents: Float[Array, "item latent"]) -> Float[Array, "item dim"]:
        return self.decoder(latents, self.config.precision)
