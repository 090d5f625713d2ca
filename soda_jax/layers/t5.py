"""The T5X encoder-decoder.

Callers supply embeddings and masks, so the published recommender, the one-pass recommender and the
Sentence-T5 text encoder share this implementation.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from soda_jax.errors import require_positive
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.matmul import matmul
from soda_jax.layers.attention import Attention, KeyValues, UnprojectedStates
from soda_jax.layers.dense import Dense, FeedForward, RmsNorm
from soda_jax.layers.initializers import create_normal_initializer
from soda_jax.layers.position_bias import PositionBias
from soda_jax.runtime.mesh import constrain_to_batch_sharding
from soda_jax.runtime.precision import check_precision


@dataclasses.dataclass(frozen=True)
class T5Config:
    """The T5 architecture. The defaults are TIGER's published sizes."""

    width: int = 128
    heads: int = 6
    head_dim: int = 64
    mlp_dim: int = 1024
    encoder_layers: int = 4
    decoder_layers: int = 4
    gated_mlp: bool = False
    tied_logits: bool = True
    embedding_scale: float = 1.0
    """Standard deviation of the initial token embeddings."""
    precision: str = "auto"
    """Operand precision of matrix products. All other computation is in float32."""
    remat: bool = False
    """Whether to recompute the activations of a layer in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        require_positive(
            self, "width", "heads", "head_dim", "mlp_dim", "encoder_layers", "decoder_layers"
        )
        check_precision(self.precision)

    def create_attention(self, rngs: nnx.Rngs) -> Attention:
        return Attention(self.width, self.heads, self.head_dim, self.precision, rngs)

    def create_feed_forward(self, rngs: nnx.Rngs) -> FeedForward:
        return FeedForward(self.width, self.mlp_dim, self.gated_mlp, self.precision, rngs)


def compute_mask_bias(
    attention_mask: Bool[Array, "*batch query key"],
) -> Float[Array, "*batch 1 query key"]:
    """Convert a mask, true where attention is allowed, to an additive bias for all heads."""
    return jnp.where(attention_mask, 0.0, -1e10)[..., None, :, :]


def _compute_offsets(query_count: int, key_count: int) -> Int[Array, "query key"]:
    """Return query position minus key position, with the queries aligned to the last keys."""
    return jnp.arange(key_count - query_count, key_count)[:, None] - jnp.arange(key_count)


def _apply_layer(layer: Callable[..., Any], remat: bool, x: Array, *inputs: Any) -> Any:
    def call_layer(x: Array) -> Any:
        return layer(constrain_to_batch_sharding(x), *inputs)

    return (jax.checkpoint(call_layer) if remat else call_layer)(x)


class EncoderLayer(nnx.Module):
    def __init__(self, config: T5Config, rngs: nnx.Rngs):
        self.pre_attention_layer_norm = RmsNorm(config.width)
        self.attention = config.create_attention(rngs)
        self.pre_mlp_layer_norm = RmsNorm(config.width)
        self.mlp = config.create_feed_forward(rngs)

    def __call__(
        self,
        x: Float[Array, "row token width"],
        bias: Float[Array, "row head token token"],
        dropout: Dropout,
    ) -> Float[Array, "row token width"]:
        return self.attend(x, None, bias, dropout)[0]

    def attend(
        self,
        x: Float[Array, "row query width"],
        key_values: KeyValues | None,
        bias: Float[Array, "row head #query key"],
        dropout: Dropout,
    ) -> tuple[Float[Array, "row query width"], KeyValues]:
        """Apply the layer with cached `key_values`, or with None those of `x`, and return them."""
        normalized = self.pre_attention_layer_norm(x)
        key_values = key_values or self.attention.project_key_values(normalized, dropout)
        x += dropout(self.attention(normalized, key_values, bias))
        return x + self.mlp(self.pre_mlp_layer_norm(x), dropout.fold_in("mlp")), key_values


class T5Encoder(nnx.Module):
    def __init__(self, config: T5Config, rngs: nnx.Rngs):
        self.relpos_bias = PositionBias(config.heads, True, rngs)
        self.layers = nnx.List(EncoderLayer(config, rngs) for _ in range(config.encoder_layers))
        self.encoder_norm = RmsNorm(config.width)
        self.remat = config.remat

    def __call__(
        self,
        x: Float[Array, "row token width"],
        attention_mask: Bool[Array, "row #token token"],
        dropout: Dropout,
    ) -> Float[Array, "row token width"]:
        offsets = _compute_offsets(x.shape[1], x.shape[1])
        bias = self.relpos_bias(offsets) + compute_mask_bias(attention_mask)
        x = dropout(x)
        for index, layer in enumerate(self.layers):
            x = _apply_layer(layer, self.remat, x, bias, dropout.fold_in(index))
        return dropout.fold_in("final").share_across(None)(self.encoder_norm(x))


class Memory(NamedTuple):
    """The cross-attention inputs per decoder layer, shared by all targets or beams of a row."""

    layers: list[KeyValues | UnprojectedStates]
    bias: Float[Array, "row #head #target token"]


type DecoderCache = list[list[KeyValues]]
"""The decoder's self-attention keys and values, indexed by layer and then by step."""


class DecoderLayer(nnx.Module):
    def __init__(self, config: T5Config, rngs: nnx.Rngs):
        self.pre_self_attention_layer_norm = RmsNorm(config.width)
        self.self_attention = config.create_attention(rngs)
        self.pre_cross_attention_layer_norm = RmsNorm(config.width)
        self.encoder_decoder_attention = config.create_attention(rngs)
        self.pre_mlp_layer_norm = RmsNorm(config.width)
        self.mlp = config.create_feed_forward(rngs)

    def __call__(
        self,
        x: Float[Array, "row target step width"],
        cache: list[KeyValues],
        self_bias: Float[Array, "head step key"],
        memory: KeyValues | UnprojectedStates,
        memory_bias: Float[Array, "row #head query token"],
        dropout: Dropout,
    ) -> tuple[Float[Array, "row target step width"], list[KeyValues]]:
        normalized = self.pre_self_attention_layer_norm(x)
        new_steps = (
            jnp.split(array, x.shape[2], axis=2)
            for array in self.self_attention.project_key_values(normalized, dropout)
        )
        cache = [*cache, *map(KeyValues, *new_steps, strict=True)]
        x += dropout(self.self_attention.attend_to_cache(normalized, cache, self_bias))

        queries = self.pre_cross_attention_layer_norm(x).reshape(len(x), -1, x.shape[-1])
        attended = self.encoder_decoder_attention(queries, memory, memory_bias)
        x += dropout.fold_in("cross")(attended.reshape(x.shape))
        return x + self.mlp(self.pre_mlp_layer_norm(x), dropout.fold_in("mlp")), cache


class T5Decoder(nnx.Module):
    def __init__(self, config: T5Config, vocabulary_size: int, rngs: nnx.Rngs):
        self.relpos_bias = PositionBias(config.heads, False, rngs)
        self.layers = nnx.List(DecoderLayer(config, rngs) for _ in range(config.decoder_layers))
        self.decoder_norm = RmsNorm(config.width)
        self.remat = config.remat
        if not config.tied_logits:
            self.logits_dense = Dense(config.width, vocabulary_size, config.precision, rngs)

    def build_memory(
        self,
        encoded: Float[Array, "row token width"],
        bias: Float[Array, "row #head #target token"],
        dropout: Dropout,
        query_count: int | None = None,
    ) -> Memory:
        """Prepare `encoded` for `query_count` decoder positions per row, or None if unknown."""
        attentions = [layer.encoder_decoder_attention for layer in self.layers]
        layers = [
            attention.build_memory(query_count, encoded, dropout.fold_in(index))
            for index, attention in enumerate(attentions)
        ]
        return Memory(layers, bias)

    def __call__(
        self,
        x: Float[Array, "row target step width"],
        memory: Memory,
        dropout: Dropout,
        cache: DecoderCache | None = None,
    ) -> tuple[Float[Array, "row target step width"], DecoderCache]:
        """Decode the steps that follow `cache`, and return their outputs and the extended cache."""
        step_count = x.shape[2]
        offsets = _compute_offsets(step_count, step_count + (len(cache[0]) if cache else 0))
        self_bias = self.relpos_bias(offsets) + compute_mask_bias(offsets >= 0)
        memory_bias = (
            jnp.repeat(memory.bias, step_count, axis=2) if memory.bias.shape[2] > 1 else memory.bias
        )
        x = dropout(x)
        new_cache = []
        for index, layer in enumerate(self.layers):
            layer_cache = cache[index] if cache else []
            inputs = layer_cache, self_bias, memory.layers[index], memory_bias
            x, layer_cache = _apply_layer(layer, self.remat, x, *inputs, dropout.fold_in(index))
            new_cache.append(layer_cache)
        return dropout.fold_in("final")(self.decoder_norm(x)), new_cache


class Embedder(nnx.Module):
    def __init__(self, config: T5Config, vocabulary_size: int, rngs: nnx.Rngs):
        initializer = create_normal_initializer(config.embedding_scale)
        self.embedding = nnx.Param(initializer(rngs.params(), (vocabulary_size, config.width)))

    def __call__(self, tokens: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
        return self.embedding[...][tokens].astype(jnp.float32)


class T5(nnx.Module):
    def __init__(self, config: T5Config, vocabulary_size: int, rngs: nnx.Rngs):
        self.config = config
        self.token_embedder = Embedder(config, vocabulary_size, rngs)
        self.encoder = T5Encoder(config, rngs)
        self.decoder = T5Decoder(config, vocabulary_size, rngs)

    def compute_logits(
        self, decoded: Float[Array, "*batch width"], tokens: slice
    ) -> Float[Array, "*batch token"]:
        """Compute the logits of the vocabulary range `tokens`."""
        if self.config.tied_logits:
            kernel = self.token_embedder.embedding[tokens].T * self.config.width**-0.5
        else:
            kernel = self.decoder.logits_dense.kernel[:, tokens]
        logits = matmul(decoded.reshape(-1, self.config.width), kernel, self.config.precision)
        return logits.reshape(*decoded.shape[:-1], -1)
