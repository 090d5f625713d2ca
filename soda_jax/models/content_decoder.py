"""A decoder-only Transformer whose logits are tied to the content of the codes and the items.

A history has one token per item. Its keys and values are computed once, and each code of the next
ID is one more token, which reads them through the last layer.
"""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from scipy import sparse

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.matmul import matmul
from soda_jax.layers.attention import KeyValues
from soda_jax.layers.dense import Dense, RmsNorm
from soda_jax.layers.initializers import create_constant_array, create_normal_initializer
from soda_jax.layers.t5 import EncoderLayer, T5Config, compute_mask_bias
from soda_jax.models.backbone import Backbone, DecodedTargets, average_states
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.content_head import ContentHead, resize_vectors
from soda_jax.models.item_dropout import derive_item_dropout
from soda_jax.models.pointer import PointerContext
from soda_jax.models.relative_time import RelativeTime

if TYPE_CHECKING:
    from soda_jax.models.content_decoder_config import ContentDecoderConfig

_VECTOR_SCALE, _CODE_SCALE = 0.3, 0.2
# Muon's steps are relative to an array's initial scale, so these have to start away from 0.
_POINTER_BY_LEVEL, _POINTER_BY_AGE = -1.0, 0.7


class ContentDecoderContext(NamedTuple):
    catalogue: Catalogue
    states: Float[Array, "row slot width"]
    history_mask: Bool[Array, "row target slot"]
    latest_states: Float[Array, "row target width"]
    key_values: KeyValues
    """The last layer's, which all targets and beams of a row share."""
    attention_bias: Float[Array, "row head target slot"]
    profiles: Float[Array, "row target dim"]
    """The sum of the history's content vectors, weighted by their age."""
    pointer: PointerContext


class _Prefix(NamedTuple):
    codes: Int[Array, "row query level"]
    match_mask: Bool[Array, "row #query slot"]
    """The history items whose IDs start with `codes`."""


def _spread_over_slots(
    by_age: Float[Array, "channel age"], slot_count: int
) -> Float[Array, "channel query slot"]:
    """Return each slot's value for every query slot. Later slots get that of age 0."""
    return by_age[:, (np.arange(slot_count)[:, None] - np.arange(slot_count)).clip(0)]


class ContentDecoder(Backbone):
    if TYPE_CHECKING:  # NNX evaluates class annotations.
        config: ContentDecoderConfig

    def __init__(self, config: ContentDecoderConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.width)
        width, precision, ages = config.width, config.precision, np.arange(config.max_history)
        layer_config = T5Config(
            width, config.heads, config.head_dim, config.mlp_dim, precision=precision
        )
        self.layers = nnx.List(EncoderLayer(layer_config, rngs) for _ in range(config.layers))
        self.from_vector = Dense(sizes.vector_dim, width, precision, rngs)
        shape = max(sizes.id_length - 1, 1) * sizes.codebook_size, width
        self.embedding = nnx.Param(create_normal_initializer(_CODE_SCALE)(rngs.params(), shape))
        self.final_norm = RmsNorm(width)
        self.head = ContentHead(sizes, width, config.item_embeddings, precision, rngs)
        if config.elapsed_time:
            self.relative_time = RelativeTime(width, config.heads)

        def create_table(values: np.ndarray) -> nnx.Param:
            return nnx.Param(jax.device_put(values.astype(np.float32)))

        attention_decays = -np.linspace(1, 0.3, config.heads)[:, None] * np.log1p(ages)
        self.item_position_bias = create_table(attention_decays)
        self.code_position_bias = create_table(attention_decays)
        self.profile_weights = create_table(0.5 / (1 + ages))
        self.pointer_by_level = nnx.Param(create_constant_array(sizes.id_length, _POINTER_BY_LEVEL))
        self.pointer_by_age = create_table(np.full((sizes.id_length, len(ages)), _POINTER_BY_AGE))

    def fit(self, catalogue: Catalogue) -> None:
        self.head.fit_codewords(catalogue)

    def _embed_prefixes(self, codes: Int[Array, "*batch level"]) -> Float[Array, "*batch width"]:
        tokens = codes + self.sizes.codebook_size * np.arange(codes.shape[-1])
        return jnp.sum(self.embedding[...][tokens], axis=-2)

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> ContentDecoderContext:
        assert catalogue.content is not None
        items, slot_count = jnp.asarray(batch.items), batch.items.shape[1]
        vector_scale = _VECTOR_SCALE * self.sizes.vector_dim**0.5
        x = vector_scale * self.from_vector(catalogue.vectors[items])
        x += self._embed_prefixes(catalogue.ids[items][..., :-1])
        x += catalogue.gather_ranked_rows(self.head.item_embedding[...], items)
        x = derive_item_dropout(dropout, self.config.item_dropout)(x)
        bias = _spread_over_slots(self.item_position_bias[...], slot_count)
        bias += compute_mask_bias(batch.compute_causal_mask())
        if self.config.elapsed_time:
            time_embeddings, time_bias = self.relative_time(batch, dropout)
            x, bias = x + time_embeddings, bias + time_bias
        for index, layer in enumerate(self.layers):
            x, key_values = layer.attend(x, None, bias, dropout.fold_in(index))

        def get_target_rows(by_age: Array) -> Float[Array, "channel row target slot"]:
            return _spread_over_slots(by_age, slot_count)[:, batch.target_slots]

        history_mask = batch.compute_history_mask()
        weights = history_mask * get_target_rows(self.profile_weights[...][None])[0]
        strengths = get_target_rows(self.pointer_by_level[...][:, None] + self.pointer_by_age[...])
        code_bias = get_target_rows(self.code_position_bias[...]).swapaxes(0, 1)
        return ContentDecoderContext(
            catalogue,
            x,
            history_mask,
            jnp.take_along_axis(x, batch.target_slots[..., None], axis=1),
            key_values,
            code_bias + compute_mask_bias(history_mask),
            matmul(weights, catalogue.content[items].astype(jnp.float32), self.config.precision),
            PointerContext(catalogue.ids[items], history_mask, jnp.moveaxis(strengths, 0, -1)),
        )

    def _decode_level(
        self, context: ContentDecoderContext, prefix: _Prefix, dropout: Dropout
    ) -> tuple[Float[Array, "row query code"], Float[Array, "row query width"]]:
        """Return the logits of the code after `prefix`, and the state that they come from."""
        x, level = context.latest_states, prefix.codes.shape[-1]
        if level:
            x, _ = self.layers[-1].attend(
                x + self._embed_prefixes(prefix.codes),
                context.key_values,
                context.attention_bias,
                dropout,
            )
        states = dropout.fold_in("final")(self.final_norm(x))
        logits = self.head.compute_logits(context.catalogue, prefix.codes, states, context.profiles)
        bias = context.pointer.compute_bias(
            prefix.match_mask, level, logits.shape[-1], self.config.precision
        )
        return logits + bias, states

    def _extend_prefix(
        self, context: ContentDecoderContext, prefix: _Prefix | None, codes: Int[Array, "row query"]
    ) -> _Prefix:
        if prefix is None:
            return _Prefix(codes[..., None][..., :0], context.history_mask)
        prefix_codes = jnp.concatenate([prefix.codes, codes[..., None]], axis=-1)
        level = prefix_codes.shape[-1]
        return _Prefix(
            prefix_codes, context.pointer.match_prefixes(prefix.match_mask, level, codes)
        )

    def decode_step(
        self,
        context: ContentDecoderContext,
        level: int,
        previous_codes: Int[Array, "row query"],
        cache: _Prefix | None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "row query code"], _Prefix]:
        prefix = self._extend_prefix(context, cache, previous_codes)
        return self._decode_level(context, prefix, dropout)[0], prefix

    def decode_targets(
        self, context: ContentDecoderContext, ids: Int[Array, "row target level"], dropout: Dropout
    ) -> DecodedTargets:
        prefix, outputs = None, []
        for level in range(ids.shape[-1]):
            prefix = self._extend_prefix(context, prefix, ids[..., level - 1])
            outputs.append(self._decode_level(context, prefix, dropout.fold_in(f"level {level}")))
        logits, states = zip(*outputs, strict=True)
        return DecodedTargets.from_levels(logits, jnp.stack(states, -2), self.sizes.codebook_size)

    def pool_history(self, context: ContentDecoderContext) -> Float[Array, "row target width"]:
        return average_states(self.final_norm(context.states), context.history_mask)

    def summarize_history(self, context: ContentDecoderContext) -> Float[Array, "row target width"]:
        return self.final_norm(context.latest_states)

    def embed_items(
        self, catalogue: Catalogue, items: Int[Array, "*batch"], dropout: Dropout
    ) -> Float[Array, "*batch width"]:
        item_dropout = derive_item_dropout(dropout, self.config.item_dropout)
        return self.head.compute_item_keys(catalogue, items, item_dropout)

    def interpolate_items(
        self, catalogue: Catalogue, weights: sparse.csr_array
    ) -> Float[np.ndarray, "new dim"]:
        """A key is a vector plus an embedding, so a new item's vector can hold both."""
        assert catalogue.popularity is not None
        table = np.asarray(self.head.item_embedding.get_value())
        embeddings = weights[:, np.asarray(catalogue.popularity.items[: len(table)])] @ table
        vectors = super().interpolate_items(catalogue, weights)
        return vectors + resize_vectors(embeddings, vectors.shape[1])
