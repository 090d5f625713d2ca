"""BERT4Rec (Sun et al., 2019, arXiv:1904.06690): a bidirectional encoder of masked histories."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from soda_jax.data.batches import Batch
from soda_jax.errors import require
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.position_bias import POSITION_BUCKET_COUNT
from soda_jax.layers.t5 import T5Encoder
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.item_table import EMBEDDING_INITIALIZER, ItemTableBackbone
from soda_jax.models.sasrec import SasRecConfig


@dataclasses.dataclass(frozen=True)
class Bert4RecConfig(SasRecConfig):
    """SASRec's sizes and one-pass rows. The `Cloze` loss selects which targets are masked."""

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> Bert4Rec:
        return Bert4Rec(self, sizes, rngs)


def _find_hidden_slots(batch: Batch, masked: Batch) -> Bool[Array, "row slot"]:
    """Return the slots that may hold the basket of a target of `masked`.

    A target's basket lies after its slot, and ends at or before the next slot that has a target.
    """
    slots = jnp.arange(batch.items.shape[1])
    target_slots = batch.target_slots[..., None]
    is_earlier = batch.target_mask[..., None] & (target_slots < slots)
    is_earlier &= batch.target_segments[..., None] == batch.segments[:, None]
    previous_target_slots = jnp.max(jnp.where(is_earlier, target_slots, -1), axis=1)
    matches = masked.target_slots[..., None] == previous_target_slots[:, None]
    return jnp.any(matches & masked.target_mask[..., None], axis=1)


def _create_neighbor_bias(head_count: int) -> Float[Array, "head bucket"]:
    """Favour the adjacent tokens on both sides, over a range that grows with the head's index."""
    distances = np.arange(POSITION_BUCKET_COUNT) % (POSITION_BUCKET_COUNT // 2)
    slopes = 2 * 0.25 ** np.arange(head_count)
    return jax.device_put(np.outer(-slopes, np.abs(distances - 1)).astype(np.float32))


class Bert4Rec(ItemTableBackbone):
    def __init__(self, config: Bert4RecConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.width, rngs)
        self.encoder = T5Encoder(config.encoder_config, rngs)
        # A mask has no item of its own, so from uniform attention it learns popularity first.
        self.encoder.relpos_bias.rel_embedding.set_value(_create_neighbor_bias(config.heads))
        self.mask_token = nnx.Param(EMBEDDING_INITIALIZER(rngs.params(), (config.width,)))

    def encode_masked_targets(
        self, batch: Batch, masked: Batch, dropout: Dropout
    ) -> Float[Array, "row masked width"]:
        """Encode each row once, with a mask token in place of the basket of each masked target.

        The mask of a target that follows its history's last slot is appended to that history.

        Args:
            batch: Packed histories with all their targets, whose slots delimit the baskets.
            masked: The same rows with only the targets to mask.
            dropout: As in `encode_history`.

        Returns:
            The encoder's output at each mask token.
        """
        slot_count = batch.items.shape[1]
        mask_shape = *masked.target_slots.shape, self.width
        masks = jnp.broadcast_to(self.mask_token[...] * self.width**0.5, mask_shape)
        x = jnp.concatenate([self.embed_inputs(batch.items), masks], axis=1)
        item_segments = jnp.where(_find_hidden_slots(batch, masked), 0, batch.segments)
        mask_segments = jnp.where(masked.target_mask, masked.target_segments, 0)
        segments = jnp.concatenate([item_segments, mask_segments], axis=1)

        # The stable sort puts a mask right after its slot, and hidden items among the padding.
        item_slots = jnp.broadcast_to(jnp.arange(slot_count), batch.items.shape)
        slots = jnp.concatenate([item_slots, masked.target_slots], axis=1)
        order = jnp.argsort(jnp.where(segments > 0, slots, slot_count), axis=1, stable=True)
        segments = jnp.take_along_axis(segments, order, axis=1)
        # No token attends to a mask, whose constant value would only dilute the items'.
        key_segments = jnp.where(order < slot_count, segments, 0)
        attention_mask = segments[:, :, None] == key_segments[:, None]
        states = self.encoder(_gather_tokens(x, order), attention_mask, dropout)
        return _gather_tokens(states, jnp.argsort(order, axis=1)[:, slot_count:])

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> Float[Array, "row target width"]:
        require(
            for_search,
            "Bert4RecConfig is bidirectional, so a next-item loss cannot train it; set "
            "RECOMMENDER_LOSSES = (@Cloze(),), as bert4rec.gin does.",
        )
        return self.encode_masked_targets(batch, batch, dropout)


def _gather_tokens(
    x: Float[Array, "row token width"], indices: Int[Array, "row index"]
) -> Float[Array, "row index width"]:
    return jnp.take_along_axis(x, indices[..., None], axis=1)
