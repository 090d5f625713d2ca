"""TIGER's layout: a bidirectional encoder over one token for each code of each history item."""

import jax.numpy as jnp

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.t5 import compute_mask_bias
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.t5_backbone import EncodedHistory, T5Backbone


class PublishedT5(T5Backbone):
    def _encode_items(self, catalogue: Catalogue, batch: Batch, dropout: Dropout) -> EncodedHistory:
        x = self._embed_tokens(catalogue, jnp.asarray(batch.items), sum_codes=False)
        x = self._add_gaps(x, batch, dropout).reshape(len(x), -1, self.width)
        segments = jnp.repeat(batch.segments, self.sizes.id_length, axis=1)
        if self.config.user_buckets:
            # A stable sort by segment puts each user token just before that history's items.
            user_segments = jnp.where(batch.target_mask, batch.target_segments, 0)
            segments = jnp.concatenate([user_segments, segments], axis=1)
            order = jnp.argsort(segments, axis=1, stable=True)
            x = jnp.concatenate([self._embed_users(batch), x], axis=1)
            x = jnp.take_along_axis(x, order[..., None], axis=1)
            segments = jnp.take_along_axis(segments, order, axis=1)
        states = self._run_encoder(x, segments, segments[:, :, None] == segments[:, None], dropout)
        token_mask = batch.target_segments[:, :, None] == segments[:, None]
        history = EncodedHistory(states, token_mask, compute_mask_bias(token_mask))
        if not self.config.elapsed_time:
            return history
        offset = self._add_elapsed_time(jnp.zeros(self.width), batch, dropout)
        return history._replace(decoder_offset=offset[:, :, None])
