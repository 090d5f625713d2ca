"""A backbone with the heads that a recipe's losses and scorers read."""

import dataclasses
from typing import Any

from flax import nnx
from jaxtyping import Array, Float, Int

from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.layers.dense import Dense, Mlp
from soda_jax.models.backbone import Backbone
from soda_jax.models.catalogue import Catalogue


@dataclasses.dataclass(frozen=True)
class HeadSizes:
    """The heads to build. A dimension of 0 omits the head."""

    latent_dim: int = 0
    """Of the projection of a pooled history to the tokenizer's latent space."""
    preference_dim: int = 0
    """Of the projection of the decoder's first output to the space of item vectors."""
    has_item_head: bool = False


class SequenceModel(nnx.Module):
    def __init__(self, backbone: Backbone, heads: HeadSizes, rngs: nnx.Rngs):
        self.backbone, self.heads = backbone, heads
        width, config = backbone.width, backbone.config
        if heads.has_item_head:
            self.item_query = Dense(width, width, config.precision, rngs)
        if heads.preference_dim:
            self.preference_projection = Mlp((width, heads.preference_dim), rngs)
        if heads.latent_dim:
            widths = width, *config.projection_layers, heads.latent_dim
            self.history_projection = Mlp(widths, rngs)

    @property
    def precision(self) -> str:
        return self.backbone.config.precision

    def compute_item_queries(self, context: Any) -> Float[Array, "row target width"]:
        """Return unit vectors. The item head's score is their inner product with an item's key."""
        return normalize_l2(self.item_query(self.backbone.summarize_history(context)))

    def compute_item_keys(
        self, catalogue: Catalogue, items: Int[Array, "*batch"], dropout: Dropout = Dropout()
    ) -> Float[Array, "*batch width"]:
        return normalize_l2(self.backbone.embed_items(catalogue, items, dropout))
