"""RPG's backbone (Hou et al., 2025, arXiv:2506.05781), which predicts an ID's codes at once."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from soda_jax.data.batches import Batch
from soda_jax.errors import require, require_positive
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.layers.dense import Dense
from soda_jax.layers.initializers import create_constant_array, create_normal_initializer
from soda_jax.layers.t5 import T5Config, T5Encoder
from soda_jax.models.backbone import Backbone, BackboneConfig, DecodedTargets, average_states
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.item_dropout import check_item_dropout, derive_item_dropout
from soda_jax.runtime.precision import check_precision


@dataclasses.dataclass(frozen=True)
class ParallelConfig(BackboneConfig):
    width: int = 64
    heads: int = 2
    """Attention heads."""
    mlp_dim: int = 256
    layers: int = 2
    max_history: int = 20
    temperature: float = 0.03
    """Divides the cosines, in training and in search."""
    item_dropout: float = 0.0
    """Additional dropout, of the encoder's inputs."""
    precision: str = "auto"

    one_pass = True

    def __post_init__(self) -> None:
        require_positive(self, "width", "heads", "mlp_dim", "layers", "max_history")
        require(
            self.width % self.heads == 0,
            f"ParallelConfig.width is {self.width}; make it a multiple of heads={self.heads}.",
        )
        require(self.temperature != 0, "ParallelConfig.temperature is 0; set it above 0.")
        check_item_dropout(self)
        check_precision(self.precision)

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> ParallelBackbone:
        return ParallelBackbone(self, sizes, rngs)


class ParallelContext(NamedTuple):
    states: Float[Array, "row slot width"]
    history_mask: Bool[Array, "row target slot"]
    latest_states: Float[Array, "row target width"]


class ParallelBackbone(Backbone):
    """A causal encoder over the mean of each item's code embeddings. For its latest state `h`, the
    logit of code `c` at level `l` is `cos(h + silu(W_l h + b_l), embedding(l, c)) / temperature`.
    """

    config: ParallelConfig

    def __init__(self, config: ParallelConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.width)
        width, heads, precision = config.width, config.heads, config.precision
        encoder_config = T5Config(
            width, heads, width // heads, config.mlp_dim, config.layers, precision=precision
        )
        shape = sizes.id_length * sizes.codebook_size, width
        self.embedding = nnx.Param(create_normal_initializer(0.1)(rngs.params(), shape))
        self.encoder = T5Encoder(encoder_config, rngs)
        # Every head starts near the identity.
        head_init = create_normal_initializer(0.02)
        self.code_heads = Dense(width, sizes.id_length * width, precision, rngs, head_init)
        self.code_head_bias = nnx.Param(create_constant_array(sizes.id_length * width))

    @property
    def group_count(self) -> int:
        return self.sizes.id_length

    def embed_items(
        self, catalogue: Catalogue, items: Int[Array, "*batch"], dropout: Dropout
    ) -> Float[Array, "*batch width"]:
        tokens = catalogue.ids[items] + jnp.arange(self.sizes.id_length) * self.sizes.codebook_size
        return jnp.mean(self.embedding[...][tokens], axis=-2) * self.width**0.5

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> ParallelContext:
        x = self.embed_items(catalogue, jnp.asarray(batch.items), dropout)
        item_dropout = derive_item_dropout(dropout, self.config.item_dropout)
        states = self.encoder(item_dropout(x), batch.compute_causal_mask(), dropout)
        latest_states = jnp.take_along_axis(states, batch.target_slots[..., None], axis=1)
        return ParallelContext(states, batch.compute_history_mask(), latest_states)

    def _decode_levels(self, context: ParallelContext, levels: slice) -> DecodedTargets:
        row_count, target_count, width = context.latest_states.shape
        latest_states = context.latest_states.reshape(-1, width)
        updates = jax.nn.silu(self.code_heads(latest_states) + self.code_head_bias[...])
        states = latest_states[:, None] + updates.reshape(len(updates), -1, width)[:, levels]
        queries = normalize_l2(states) / self.config.temperature
        keys = normalize_l2(self.embedding[...]).reshape(self.sizes.id_length, -1, width)[levels]
        logits = compute_inner_products(queries.swapaxes(0, 1), keys, self.config.precision)
        shape = row_count, target_count, len(keys), -1
        return DecodedTargets(logits.swapaxes(0, 1).reshape(shape), states.reshape(shape))

    def decode_step(
        self,
        context: ParallelContext,
        level: int,
        previous_codes: Int[Array, "row query"],
        cache: None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "row query code"], None]:
        return self._decode_levels(context, slice(level, level + 1)).logits[:, :, 0], None

    def decode_targets(
        self, context: ParallelContext, ids: Int[Array, "row target level"], dropout: Dropout
    ) -> DecodedTargets:
        return self._decode_levels(context, slice(ids.shape[-1]))

    def pool_history(self, context: ParallelContext) -> Float[Array, "row target width"]:
        return average_states(context.states, context.history_mask)

    def summarize_history(self, context: ParallelContext) -> Float[Array, "row target width"]:
        return context.latest_states
