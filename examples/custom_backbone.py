"""A custom backbone: one causal transformer reads the history and generates the next ID.

From this directory:

    soda-jax train --import custom_backbone --gin_file custom_backbone.gin --data DATA --out RUN
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from soda_jax import Backbone, BackboneConfig, Batch, Catalogue, CatalogueSizes, Dropout


@dataclasses.dataclass(frozen=True)
class DecoderOnlyConfig(BackboneConfig):
    width: int = 128
    heads: int = 2
    layers: int = 2
    max_history: int = 20

    one_pass = True  # Attention is causal, so every slot can be a training target.

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> Backbone:
        return DecoderOnly(self, sizes, rngs)


class KeyValues(NamedTuple):
    keys: Float[Array, "row *position head dim"]
    values: Float[Array, "row *position head dim"]


class Context(NamedTuple):
    layers: list[KeyValues]
    bias: Float[Array, "row head target slot"]
    latest_states: Float[Array, "row target width"]


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs):
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.LinearGeneral(width, (3, heads, width // heads), rngs=rngs)
        self.out = nnx.LinearGeneral((heads, width // heads), width, axis=(-2, -1), rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 2 * width, rngs=rngs)
        self.mlp_out = nnx.Linear(2 * width, width, rngs=rngs)

    def project_inputs(self, x: Array) -> tuple[Array, KeyValues]:
        queries, keys, values = jnp.unstack(self.qkv(self.attention_norm(x)), axis=-3)
        return queries * queries.shape[-1] ** -0.5, KeyValues(keys, values)

    def add_outputs(self, x: Array, attended: Array, dropout: Dropout) -> Array:
        x += dropout.fold_in("attention")(self.out(attended))
        return x + dropout.fold_in("mlp")(self.mlp_out(jax.nn.relu(self.mlp_in(self.mlp_norm(x)))))


class DecoderOnly(Backbone):
    """The sequence is one token per history item, followed by the target's codes so far."""

    def __init__(self, config: DecoderOnlyConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.width)
        self.codes = nnx.Embed(sizes.id_length * sizes.codebook_size, config.width, rngs=rngs)
        self.from_vector = nnx.Linear(sizes.vector_dim, config.width, rngs=rngs)
        self.age_bias = nnx.Param(jnp.zeros((config.max_history, config.heads)))
        self.blocks = nnx.List(
            Block(config.width, config.heads, rngs) for _ in range(config.layers)
        )
        self.final_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.classifiers = nnx.List(
            nnx.Linear(config.width, sizes.codebook_size, rngs=rngs) for _ in range(sizes.id_length)
        )

    def _compute_bias(self, ages: Int[Array, "#row query slot"], mask: Array) -> Array:
        bias = self.age_bias[...][ages.clip(0, self.config.max_history - 1)]
        return jnp.where(mask[:, None], jnp.moveaxis(bias, -1, 1), -1e10)

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> Context:
        offsets = jnp.arange(self.sizes.id_length) * self.sizes.codebook_size
        x = self.codes(catalogue.ids[batch.items] + offsets).sum(axis=-2)
        x = dropout(x + self.from_vector(catalogue.vectors[batch.items]))
        slots = jnp.arange(x.shape[1])
        bias = self._compute_bias((slots[:, None] - slots)[None], batch.compute_causal_mask())
        layers = []
        for index, block in enumerate(self.blocks):
            queries, key_values = block.project_inputs(x)
            attended = jax.nn.dot_product_attention(queries, *key_values, bias, scale=1.0)
            x = block.add_outputs(x, attended, dropout.fold_in(index))
            layers.append(key_values)
        target_bias = self._compute_bias(batch.compute_ages(), batch.compute_history_mask())
        return Context(
            layers, target_bias, jnp.take_along_axis(x, batch.target_slots[..., None], 1)
        )

    def decode_step(
        self,
        context: Context,
        level: int,
        previous_codes: Int[Array, "row query"],
        cache: list[KeyValues] | None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "row query code"], list[KeyValues] | None]:
        if level == 0:  # The latest item's token predicts the first code.
            return self.classifiers[0](self.final_norm(context.latest_states)), None
        x = dropout(self.codes(previous_codes + (level - 1) * self.sizes.codebook_size))
        new_cache = []
        for index, (block, history) in enumerate(zip(self.blocks, context.layers, strict=True)):
            queries, key_values = block.project_inputs(x)
            prefix = jax.tree.map(lambda array: array[:, :, None], key_values)
            if cache:
                prefix = jax.tree.map(
                    lambda *arrays: jnp.concatenate(arrays, 2), cache[index], prefix
                )
            # All of a row's queries share the history's keys; each has a separate prefix.
            history_logits = jnp.einsum("rqhd,rshd->rhqs", queries, history.keys) + context.bias
            prefix_logits = jnp.einsum("rqhd,rqshd->rhqs", queries, prefix.keys)
            weights = jax.nn.softmax(jnp.concatenate([history_logits, prefix_logits], -1))
            attended = jnp.einsum("rhqs,rshd->rqhd", weights[..., :-level], history.values)
            attended += jnp.einsum("rhqs,rqshd->rqhd", weights[..., -level:], prefix.values)
            x = block.add_outputs(x, attended, dropout.fold_in(index))
            new_cache.append(prefix)
        return self.classifiers[level](self.final_norm(x)), new_cache

    def pool_history(self, context: Context) -> Float[Array, "row target width"]:
        """Optional: this lets SODA's loss use the backbone."""
        return self.final_norm(context.latest_states)
