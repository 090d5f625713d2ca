"""Search over IDs of several independent groups of codes; see `Backbone.group_count`.

An item's score is the mean of its groups' log-probabilities. Groups of several codes each have a
trie and a beam. Groups of one code identify no item, so then every item is scored.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.gumbel import Sampling, sample_top_k_indices
from soda_jax.kernels.matmul import materialize
from soda_jax.kernels.reductions import log_softmax
from soda_jax.models.backbone import Backbone
from soda_jax.retrieval.prefix_trie import PrefixTrie, TrieArrays
from soda_jax.tokenization.semantic_ids import split_groups

type ScoredItems = tuple[Int[Array, "user beam"], Float[Array, "user beam"]]

_ITEMS_PER_CHUNK = 4096


@struct.dataclass
class GroupedTries:
    """Replaces `TrieArrays` in a search over several groups."""

    tries: tuple[TrieArrays, ...]
    """Those of `build_tries`."""
    ids: Int[Array, "item level"]

    def contains_items(self, items: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
        return self.tries[0].contains_items(items)


def build_tries(
    ids: Int[np.ndarray, "item level"],
    group_count: int,
    members: Int[np.ndarray, " member"] | None,
) -> tuple[PrefixTrie, ...]:
    """Return a trie for each group, or for groups of one code, a flat trie of the item indices."""
    is_flat = 1 < group_count == ids.shape[1]
    tables = [np.arange(len(ids))[:, None]] if is_flat else split_groups(ids, group_count)
    return tuple(PrefixTrie.from_ids(table, members) for table in tables)


def _select_items(
    width: int,
    items: Int[Array, "user candidate"],
    scores: Float[Array, "user candidate"],
    sampling: Sampling | None,
    request_indices: Int[Array | np.ndarray, " user"],
) -> ScoredItems:
    indices = sample_top_k_indices(scores, items, request_indices, sampling, width)
    items, scores = jnp.take_along_axis(items, indices, 1), jnp.take_along_axis(scores, indices, 1)
    return jnp.where(scores > -jnp.inf, items, -1), scores


def merge_beams(
    backbone: Backbone,
    context: Any,
    ids: Int[Array, "item level"],
    beams: Sequence[ScoredItems],
    sampling: Sampling | None,
    request_indices: Int[Array | np.ndarray, " user"],
) -> ScoredItems:
    """Score each group's beam by the other groups too, and select one beam from their union."""
    items, width = jnp.hstack([beam_items for beam_items, _ in beams]), beams[0][0].shape[1]
    totals = jnp.zeros(items.shape)
    for group, (_, beam_log_p) in enumerate(beams):
        other_items = jnp.roll(items, -group * width, axis=1)[:, width:]
        codes = ids[other_items][..., group :: len(beams)]
        logits = backbone.decode_group(context, group, codes, Dropout())
        other_log_p = sum(
            jnp.take_along_axis(log_softmax(level_logits), codes[..., step, None], -1)[..., 0]
            for step, level_logits in enumerate(logits)
        )
        totals += jnp.roll(jnp.hstack([beam_log_p, other_log_p]), group * width, axis=1)
    earlier_mask = jnp.tri(items.shape[1], k=-1, dtype=bool)
    duplicate_mask = jnp.any(earlier_mask & (items[..., None] == items[:, None]), axis=-1)
    scores = jnp.where(duplicate_mask | (items < 0), -jnp.inf, totals / len(beams))
    return _select_items(width, items, scores, sampling, request_indices)


def rank_all_items(
    width: int,
    backbone: Backbone,
    context: Any,
    index: GroupedTries,
    masked_leaves: Int[Array | np.ndarray, "user slot"],
    sampling: Sampling | None,
    request_indices: Int[Array | np.ndarray, " user"],
) -> ScoredItems:
    """Score each leaf of the flat trie by one lookup per code, in chunks that bound the memory."""
    (trie,), user_count, id_length = index.tries, len(masked_leaves), index.ids.shape[1]
    unread_ids = jnp.zeros((user_count, 1, id_length), jnp.int32)
    log_p = log_softmax(backbone.decode_targets(context, unread_ids, Dropout()).logits[:, 0])
    # With users on the last axis, a lookup reads one contiguous row.
    tables = materialize(log_p.transpose(1, 2, 0) / id_length)
    chunk_count = -(-len(trie.items) // _ITEMS_PER_CHUNK)
    chunk_size, leaf_count = -(-len(trie.items) // chunk_count), trie.first_child[0, 1]

    def add_chunk(chunk: Array, best: ScoredItems) -> ScoredItems:
        leaves = chunk * chunk_size + jnp.arange(chunk_size)
        items = jnp.take(trie.items, leaves, mode="clip")
        codes = index.ids[items]
        totals = sum(
            jnp.take(tables[level], codes[:, level], axis=0, mode="clip")
            for level in range(id_length)
        )
        leaf_mask = (leaves < leaf_count) & jnp.take(trie.node_mask[0], leaves, mode="clip")
        scores = jnp.where(leaf_mask, materialize(jnp.asarray(totals)).T, -jnp.inf)
        columns = jnp.where(masked_leaves >= leaves[0], masked_leaves - leaves[0], chunk_size)
        scores = jax.vmap(lambda row, at: row.at[at].set(-jnp.inf, mode="drop"))(scores, columns)
        candidates = jnp.hstack([best[0], jnp.broadcast_to(items, scores.shape)])
        scores = jnp.hstack([best[1], scores])
        return _select_items(width, candidates, scores, sampling, request_indices)

    shape = user_count, width
    empty_beam = jnp.full(shape, -1, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32)
    return jax.lax.fori_loop(0, chunk_count, add_chunk, empty_beam)
