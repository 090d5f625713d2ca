"""SASRec (Kang and McAuley, 2018, arXiv:1808.09781): causal self-attention over item embeddings."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from soda_jax.data.batches import Batch
from soda_jax.errors import require, require_positive
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.t5 import T5Config, T5Encoder
from soda_jax.models.backbone import BackboneConfig
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.item_table import ItemTableBackbone
from soda_jax.runtime.precision import check_precision


@dataclasses.dataclass(frozen=True)
class SasRecConfig(BackboneConfig):
    width: int = 64
    heads: int = 2
    mlp_dim: int = 256
    layers: int = 2
    max_history: int = 20
    precision: str = "auto"

    one_pass = True
    uses_semantic_ids: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "width", "heads", "mlp_dim", "layers", "max_history")
        require(
            self.width % self.heads == 0,
            f"{type(self).__name__}.width is {self.width}; "
            f"make it a multiple of heads={self.heads}.",
        )
        check_precision(self.precision)

    @property
    def encoder_config(self) -> T5Config:
        width, heads = self.width, self.heads
        return T5Config(
            width, heads, width // heads, self.mlp_dim, self.layers, precision=self.precision
        )

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> ItemTableBackbone:
        return SasRec(self, sizes, rngs)


class SasRec(ItemTableBackbone):
    def __init__(self, config: SasRecConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.width, rngs)
        self.encoder = T5Encoder(config.encoder_config, rngs)

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> Float[Array, "row target width"]:
        states = self.encoder(self.embed_inputs(batch.items), batch.compute_causal_mask(), dropout)
        return jnp.take_along_axis(states, batch.target_slots[..., None], axis=1)
