"""The one-pass layout: a causal encoder over one token per item, with a target at every slot."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.position_bias import PositionBias
from soda_jax.layers.t5 import compute_mask_bias
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.t5_backbone import EncodedHistory, T5Backbone, T5Context

if TYPE_CHECKING:
    from soda_jax.models.generator_config import GeneratorConfig


class OnePassT5(T5Backbone):
    """A causal token does not encode that it is the latest. So the decoder gets a recency bias,
    and the latest item's encoder state is added to its inputs."""

    def __init__(self, config: GeneratorConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, rngs)
        self.recency_bias = PositionBias(config.t5.heads, False, rngs)

    def _encode_items(self, catalogue: Catalogue, batch: Batch, dropout: Dropout) -> EncodedHistory:
        x = self._embed_tokens(catalogue, jnp.asarray(batch.items), sum_codes=True)[:, :, 0]
        x = self._add_gaps(x, batch, dropout)
        if self.config.user_buckets:
            x += self._embed_users(batch)
        segments = jnp.asarray(batch.segments)
        states = self._run_encoder(x, segments, batch.compute_causal_mask(), dropout)
        token_mask = batch.compute_history_mask()
        bias = compute_mask_bias(token_mask) + self.recency_bias(batch.compute_ages())
        latest_states = jnp.take_along_axis(states, batch.target_slots[..., None], axis=1)
        offset = self._add_elapsed_time(latest_states, batch, dropout)
        return EncodedHistory(states, token_mask, bias, offset[:, :, None])

    def summarize_history(self, context: T5Context) -> Float[Array, "row target width"]:
        return jnp.squeeze(context.history.decoder_offset, axis=2)
