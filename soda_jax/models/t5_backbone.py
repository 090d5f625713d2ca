"""What the two T5 layouts share: item tokens, the encoder's masks and the decoder."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.dense import Dense
from soda_jax.layers.initializers import create_normal_initializer
from soda_jax.layers.t5 import T5, DecoderCache, Memory
from soda_jax.models.backbone import Backbone, DecodedTargets, average_states
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.item_dropout import derive_item_dropout
from soda_jax.models.pointer import Pointer, PointerContext
from soda_jax.models.time_embedding import TimeEmbedding, hide_durations

if TYPE_CHECKING:
    from soda_jax.models.generator_config import GeneratorConfig


class EncodedHistory(NamedTuple):
    """What a layout's encoder gives to the decoder."""

    states: Float[Array, "row token width"]
    token_mask: Bool[Array, "row target token"]
    attention_bias: Float[Array, "row #head target token"]
    decoder_offset: Float[Array, "row target 1 width"] | float = 0.0
    """Added to the decoder's inputs."""


class T5Context(NamedTuple):
    history: EncodedHistory
    memory: Memory
    pointer: PointerContext | None


class T5Cache(NamedTuple):
    decoder: DecoderCache | None = None
    match_mask: Bool[Array, "row query slot"] | None = None
    """The history items whose IDs start with the codes so far."""


class T5Backbone(Backbone):
    """The vocabulary is token 0, which pads and starts; each level's codes; the user buckets; and
    a start token for each further ID set. All sets share the decoder."""

    if TYPE_CHECKING:  # NNX evaluates class annotations.
        config: GeneratorConfig

    def __init__(self, config: GeneratorConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.t5.width)
        self.t5 = T5(config.t5, self._get_start_token(config.id_sets), rngs)
        if config.item_vectors:
            self.from_vector = Dense(sizes.vector_dim, self.width, config.precision, rngs)
        if config.item_embeddings:
            shape = min(config.item_embeddings, sizes.item_count), self.width
            self.item_embedding = nnx.Param(create_normal_initializer(0.02)(rngs.params(), shape))
        if config.pointer:
            self.pointer = Pointer(sizes.id_length, config.max_history)
        if config.elapsed_time:
            self.gap_embedding = TimeEmbedding(self.width)
            self.elapsed_embedding = TimeEmbedding(2 * self.width)

    @property
    def group_count(self) -> int:
        return self.config.id_sets

    def _encode_items(self, catalogue: Catalogue, batch: Batch, dropout: Dropout) -> EncodedHistory:
        raise NotImplementedError

    def _get_token_offset(self, level: int) -> int:
        return 1 + level * self.sizes.codebook_size

    def _get_start_token(self, group: int) -> int:
        user_tokens_end = self._get_token_offset(self.sizes.id_length) + self.config.user_buckets
        return user_tokens_end + group - 1 if group else 0

    def _to_tokens(self, ids: Int[Array, "*batch level"]) -> Int[Array, "*batch level"]:
        return ids + jnp.array([self._get_token_offset(level) for level in range(ids.shape[-1])])

    def _embed_tokens(
        self,
        catalogue: Catalogue,
        items: Int[Array, "*batch"],
        sum_codes: bool,
        dropout: Dropout = Dropout(),
    ) -> Float[Array, "*batch token width"]:
        """Embed each of an item's codes as a token, or with `sum_codes` all of them as one."""
        x = self.t5.token_embedder(self._to_tokens(catalogue.ids[items]))
        if sum_codes:
            x = functools.reduce(jnp.add, jnp.split(x, x.shape[-2], axis=-2))
        if self.config.item_vectors:
            # Vectors have unit norm, whereas embeddings have unit variance.
            vectors = self.from_vector(catalogue.vectors[items])
            x += vectors[..., None, :] * self.sizes.vector_dim**0.5
        if self.config.item_embeddings:
            embeddings = catalogue.gather_ranked_rows(self.item_embedding[...], items)
            x += dropout(embeddings)[..., None, :]
        return x

    def _embed_users(self, batch: Batch) -> Float[Array, "row target width"]:
        buckets = (batch.users % self.config.user_buckets).astype(jnp.int32)
        return self.t5.token_embedder(self._get_token_offset(self.sizes.id_length) + buckets)

    def _add_gaps(
        self, x: Float[Array, "row slot *token width"], batch: Batch, dropout: Dropout
    ) -> Float[Array, "row slot *token width"]:
        if not self.config.elapsed_time:
            return x
        assert batch.columns is not None
        gaps = self.gap_embedding(hide_durations(jnp.asarray(batch.columns["gap"]), dropout))
        return x + jnp.expand_dims(gaps, range(2, x.ndim - 1))

    def _add_elapsed_time(
        self, x: Float[Array, "#row #target width"], batch: Batch, dropout: Dropout
    ) -> Float[Array, "row target width"]:
        """Scale as well as shift, so that a stale history can count for less."""
        if not self.config.elapsed_time:
            return x
        modulation = self.elapsed_embedding(hide_durations(jnp.asarray(batch.elapsed), dropout))
        scales, shifts = jnp.split(modulation, 2, axis=-1)
        return x * (1 + scales) + shifts

    def _share_dropout(self, dropout: Dropout, groups: Int[Array, "..."]) -> Dropout:
        return dropout.share_across(groups) if self.config.shared_dropout else dropout

    def _run_encoder(
        self,
        x: Float[Array, "row token width"],
        segments: Int[Array, "row token"],
        attention_mask: Bool[Array, "row token token"],
        dropout: Dropout,
    ) -> Float[Array, "row token width"]:
        row_count, token_count = segments.shape
        histories = jnp.arange(row_count)[:, None] * (token_count + 1) + segments
        encoder_dropout = self._share_dropout(dropout.fold_in("encoder"), histories)
        x = derive_item_dropout(dropout, self.config.item_dropout)(x)
        return self.t5.encoder(x, attention_mask, encoder_dropout)

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> T5Context:
        history = self._encode_items(catalogue, batch, dropout)
        # Training decodes each target once, for which a memory without keys can be cheaper.
        query_count = None if for_search else batch.targets.shape[1] * self.sizes.id_length
        memory = self.t5.decoder.build_memory(
            history.states, history.attention_bias, dropout.fold_in("memory"), query_count
        )
        pointer = self.pointer(catalogue.ids, batch) if self.config.pointer else None
        return T5Context(history, memory, pointer)

    def _compute_level_logits(
        self,
        context: T5Context,
        states: Float[Array, "row query width"],
        level: int,
        previous_codes: Int[Array, "row query"],
        match_mask: Bool[Array, "row query slot"] | None,
    ) -> tuple[Float[Array, "row query code"], Bool[Array, "row query slot"] | None]:
        tokens = slice(self._get_token_offset(level), self._get_token_offset(level + 1))
        logits, pointer = self.t5.compute_logits(states, tokens), context.pointer
        if pointer is None:
            return logits, None
        # The pointer compares `previous_codes` with the level before the one that it is given.
        match_mask = pointer.match_prefixes(
            match_mask, level - self.group_count + 1, previous_codes
        )
        bias = pointer.compute_bias(match_mask, level, logits.shape[-1], self.config.precision)
        return logits + bias, match_mask

    def decode_step(
        self,
        context: T5Context,
        level: int,
        previous_codes: Int[Array, "row query"],
        cache: T5Cache | None,
        dropout: Dropout,
    ) -> tuple[Float[Array, "row query code"], T5Cache]:
        decoder_cache, match_mask = cache or T5Cache()
        previous_level = level - self.group_count
        tokens = previous_codes + (
            self._get_start_token(level)
            if previous_level < 0
            else self._get_token_offset(previous_level)
        )
        x = self.t5.token_embedder(tokens)[:, :, None] + context.history.decoder_offset
        states, decoder_cache = self.t5.decoder(x, context.memory, dropout, decoder_cache)
        logits, match_mask = self._compute_level_logits(
            context, states[:, :, 0], level, previous_codes, match_mask
        )
        return logits, T5Cache(decoder_cache, match_mask)

    def decode_targets(
        self, context: T5Context, ids: Int[Array, "row target level"], dropout: Dropout
    ) -> DecodedTargets:
        row_count, target_count, level_count = ids.shape
        tokens, stride = self._to_tokens(ids), self.group_count
        examples = jnp.arange(row_count * target_count).reshape(row_count, target_count, 1)
        dropout = self._share_dropout(dropout.fold_in("decoder"), examples)
        logits, states = {}, {}
        for group in range(min(stride, level_count)):
            shifted_tokens = jnp.pad(
                tokens[..., group::stride][..., :-1],
                ((0, 0), (0, 0), (1, 0)),
                constant_values=self._get_start_token(group),
            )
            x = self.t5.token_embedder(shifted_tokens) + context.history.decoder_offset
            group_dropout = dropout.fold_in(f"group {group}") if group else dropout
            outputs, _ = self.t5.decoder(x, context.memory, group_dropout)
            match_mask = None
            for step, level in enumerate(range(group, level_count, stride)):
                states[level], previous_codes = (
                    outputs[:, :, step],
                    ids[..., max(level - stride, 0)],
                )
                logits[level], match_mask = self._compute_level_logits(
                    context, states[level], level, previous_codes, match_mask
                )
        return DecodedTargets(
            jnp.stack([logits[level] for level in range(level_count)], axis=-2),
            jnp.stack([states[level] for level in range(level_count)], axis=-2),
        )

    def pool_history(self, context: T5Context) -> Float[Array, "row target width"]:
        return average_states(context.history.states, context.history.token_mask)

    def embed_items(
        self, catalogue: Catalogue, items: Int[Array, "*batch"], dropout: Dropout
    ) -> Float[Array, "*batch width"]:
        item_dropout = derive_item_dropout(dropout, self.config.item_dropout)
        return self._embed_tokens(catalogue, items, True, item_dropout)[..., 0, :]
