"""The item embeddings and the tied softmax of the backbones without semantic IDs."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.layers.initializers import create_normal_initializer
from soda_jax.models.backbone import Backbone, BackboneConfig
from soda_jax.models.catalogue import CatalogueSizes

EMBEDDING_INITIALIZER = create_normal_initializer(0.02)
# Reductions over logits vectorize at multiples of this length; see kernels/reductions.py.
_ITEM_MULTIPLE = 512


class ItemTableBackbone(Backbone):
    """An ID is the item's index, so `NextItem` is the full softmax and beam search is top-k.

    A subclass defines `encode_history`, which returns one state for each target.
    """

    def __init__(self, config: BackboneConfig, sizes: CatalogueSizes, width: int, rngs: nnx.Rngs):
        super().__init__(config, sizes, width)
        shape = -(-sizes.item_count // _ITEM_MULTIPLE) * _ITEM_MULTIPLE, width
        self.embedding = nnx.Param(EMBEDDING_INITIALIZER(rngs.params(), shape))

    def embed_inputs(
        self, items: Int[Array | np.ndarray, "row slot"]
    ) -> Float[Array, "row slot width"]:
        return self.embedding[...][items] * self.width**0.5

    def compute_item_logits(
        self, states: Float[Array, "row target width"]
    ) -> Float[Array, "row target item"]:
        """Return logits for every row of the table. Those of its padding are -1e10."""
        table = self.embedding[...]
        logits = compute_inner_products(
            states.reshape(-1, self.width), table, self.config.precision
        )
        logits += jnp.where(jnp.arange(len(table)) < self.sizes.item_count, 0.0, -1e10)
        return logits.reshape(*states.shape[:-1], -1)

    def decode_step(
        self,
        context: Float[Array, "row target width"],
        level: int,
        previous_codes: Int[Array, "row target"],
        cache: None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "row target item"], None]:
        return self.compute_item_logits(context), None
