"""Beam search, as one jitted function from histories to items."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.gumbel import Sampling, compute_gumbel_noise, perturb_scores
from soda_jax.kernels.reductions import log_softmax
from soda_jax.layers.weights import Weights
from soda_jax.models.backbone import Backbone
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.id_groups import GroupedTries, merge_beams, rank_all_items
from soda_jax.retrieval.prefix_trie import TrieArrays
from soda_jax.retrieval.sampling import SampledPrefixes, compute_sort_keys, sample_children
from soda_jax.runtime.mesh import constrain_to_batch_sharding

type SearchIndex = TrieArrays | GroupedTries

# The keys of other noise are the indices of nodes or of items, which never get this large.
_ROOT_NOISE_KEY = 2**31 - 1


class SearchResults(NamedTuple):
    """`batch` is `user`, or `user variant` in the result of a whole search."""

    items: Int[Any, "*batch beam"]
    """Padded with -1."""
    scores: Float[Any, "*batch beam"]
    """Log-probabilities, padded with -inf."""
    sort_keys: Float[Any, "*batch beam"]
    """In descending order: `scores`, plus any sampling noise, so that draws can be merged."""
    log_normalizers: Float[Any, "*batch 1"]
    """What rescoring subtracted from the mixer's scores; otherwise 0."""
    features: Float[Any, "*batch feature beam"]
    """The scorers' features of `items`."""
    mean_features: Float[Any, "*batch feature"]
    """Over all candidates of rescoring."""

    @classmethod
    def from_beam(
        cls,
        items: Int[Array, "*batch beam"],
        scores: Float[Array, "*batch beam"],
        sort_keys: Float[Array, "*batch beam"],
        feature_count: int = 0,
    ) -> SearchResults:
        *batch, width = items.shape
        shapes = (1,), (feature_count, width), (feature_count,)
        return cls(items, scores, sort_keys, *(jnp.zeros((*batch, *shape)) for shape in shapes))


class SearchBatch(NamedTuple):
    histories: Batch
    """One history per row."""
    masked_nodes: Int[Array | np.ndarray, "user level slot"]
    """The trie nodes that each user's search must not enter, for one trie after another."""
    request_indices: Int[Array | np.ndarray, " user"]
    """Each history's index among all those searched, so that batching changes no sample."""
    seen_items: Int[Array | np.ndarray, "user slot"]
    """For rescoring: the untruncated history, newest first, padded with -1."""
    seen_columns: Mapping[str, Shaped[Array | np.ndarray, "user slot"]]
    """For rescoring: `Query.columns`."""
    excluded_items: Int[Array | np.ndarray, "user slot"]
    """For rescoring: the items that must not be recommended, padded with -1."""


def _gather_beams(values: Array, indices: Int[Array, "user beam"]) -> Array:
    """Return `values[user, indices[user]]`, in a form that stays on each user's device."""
    return jax.vmap(lambda row, index: row.at[index].get(mode="promise_in_bounds"))(values, indices)


def _gather_candidates[Tree](candidates: Tree, indices: Int[Array, "user beam"]) -> Tree:
    return jax.tree.map(lambda x: _gather_beams(x.reshape(len(indices), -1), indices), candidates)


@jax.vmap
def _mask_nodes(
    scores: Float[Array, " beam*child"],
    first_children: Int[Array, " beam"],
    child_counts: Int[Array, " beam"],
    masked_nodes: Int[Array | np.ndarray, " slot"],
) -> Float[Array, " beam*child"]:
    """Set the scores of `masked_nodes` to -inf. Each is a child of at most one beam."""
    children, out_of_range = masked_nodes[:, None] - first_children, len(scores)
    indices = jnp.arange(0, out_of_range, out_of_range // len(first_children)) + children
    child_mask = (children >= 0) & (children < child_counts)
    indices = jnp.min(jnp.where(child_mask, indices, out_of_range), axis=1)
    return scores.at[indices].set(-jnp.inf, mode="drop")


def _select_top_candidates(
    scores: Float[Array, "user beam child"], width: int
) -> tuple[Int[Array, "user width"], Int[Array, "user width"], Int[Array, "user width"]]:
    """Return the best candidates' flat indices, their parent beams and their child indices."""
    flat_scores = scores.reshape(len(scores), -1)
    _, indices = jax.lax.top_k(flat_scores, min(width, flat_scores.shape[1]))
    return indices, *jnp.divmod(indices, scores.shape[2])


def map_exclusion_variants(
    search: Callable[[SearchBatch], SearchResults],
    width: int,
    variant_count: Int[Array, ""],
    batch: SearchBatch,
    feature_count: int = 0,
) -> SearchResults:
    """Run `search` on `batch`, and if `variant_count` is 2, again without its exclusions.

    The count is traced, so one compiled function with one copy of `search` serves both cases.
    """

    def run_variant(index: Array, outputs: SearchResults) -> SearchResults:
        variant = batch._replace(
            masked_nodes=jnp.where(index == 0, batch.masked_nodes, -1),
            excluded_items=jnp.where(index == 0, batch.excluded_items, -1),
        )
        return jax.tree.map(
            lambda output, x: constrain_to_batch_sharding(output.at[:, index].set(x)),
            outputs,
            search(variant),
        )

    shape = len(batch.masked_nodes), 2, width
    items, scores = jnp.full(shape, -1, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32)
    empty_outputs = SearchResults.from_beam(items, scores, scores, feature_count)
    return jax.lax.fori_loop(0, variant_count, run_variant, empty_outputs)


def run_beam_search(
    width: int,
    model: Weights[SequenceModel],
    catalogue: Catalogue,
    trie: SearchIndex,
    sampling: Sampling | None,
    variant_count: Int[Array, ""],
    batch: SearchBatch,
) -> SearchResults:
    """Return items and their log-probabilities, padded with -1 and -inf, by exclusion variant.

    They are sorted by score, or with `sampling` in the order drawn. Codes that lead to no item are
    masked after the softmax, without renormalizing.
    """
    backbone = model.to_module().backbone
    context = backbone.encode_history(catalogue, batch.histories, Dropout(), True)
    search = functools.partial(decode_beams, width, backbone, context, trie, sampling)
    return map_exclusion_variants(search, width, variant_count, batch)


def decode_beams(
    width: int,
    backbone: Backbone,
    context: Any,
    trie: SearchIndex,
    sampling: Sampling | None,
    batch: SearchBatch,
) -> SearchResults:
    """Return `width` items and their scores. A backbone of several groups needs `GroupedTries`."""
    if isinstance(trie, TrieArrays):
        assert backbone.group_count == 1
        return _decode_group_beam(width, backbone, context, trie, sampling, batch, 0)
    selection = sampling, batch.request_indices
    if len(trie.tries) == 1:
        masked_leaves = batch.masked_nodes[:, 0]
        items, scores = rank_all_items(width, backbone, context, trie, masked_leaves, *selection)
    else:
        beams = [
            _decode_group_beam(width, backbone, context, group_trie, None, batch, group)[:2]
            for group, group_trie in enumerate(trie.tries)
        ]
        items, scores = merge_beams(backbone, context, trie.ids, beams, *selection)
    sort_keys = perturb_scores(scores, items, batch.request_indices, sampling)
    return SearchResults.from_beam(items, scores, sort_keys)


def _decode_group_beam(
    width: int,
    backbone: Backbone,
    context: Any,
    trie: TrieArrays,
    sampling: Sampling | None,
    batch: SearchBatch,
    group: int,
) -> SearchResults:
    user_count = len(batch.masked_nodes)
    nodes = codes = jnp.zeros((user_count, 1), jnp.int32)
    scores, cache = jnp.zeros((user_count, 1)), None
    samples = SampledPrefixes(scores, scores)
    if sampling:  # The root's noise changes no order, but makes the leaves' a Gumbel sample.
        noise = compute_gumbel_noise(sampling.seed, batch.request_indices, nodes + _ROOT_NOISE_KEY)
        samples = SampledPrefixes(scores, noise)

    for level, branching in enumerate(trie.branching):
        id_level = group + level * backbone.group_count
        logits, cache = backbone.decode_step(context, id_level, codes, cache, Dropout())
        first_children = trie.first_child[level, nodes]
        child_counts = trie.first_child[level, nodes + 1] - first_children
        child_counts = jnp.where(scores > -jnp.inf, child_counts, 0)
        child_nodes = first_children[..., None] + jnp.arange(branching)
        child_codes = jnp.take(trie.codes[level], child_nodes, mode="clip")
        log_p = jnp.take_along_axis(log_softmax(logits), child_codes, axis=-1, mode="clip")
        child_mask = jnp.arange(branching) < child_counts[..., None]
        child_mask &= jnp.asarray(trie.node_mask).at[level, child_nodes].get(mode="clip")
        candidates = jnp.where(child_mask, scores[..., None] + log_p, -jnp.inf)
        candidates = _mask_nodes(
            candidates.reshape(user_count, -1),
            first_children,
            child_counts,
            batch.masked_nodes[:, group * len(trie.branching) + level],
        ).reshape(candidates.shape)
        if sampling:
            noise_keys = child_nodes * len(trie.branching) + level
            noise = compute_gumbel_noise(sampling.seed, batch.request_indices, noise_keys)
            samples = sample_children(samples, candidates, sampling.temperature, noise)

        indices, parents, children = _select_top_candidates(
            samples.perturbed if sampling else candidates, width
        )
        scores = _gather_candidates(candidates, indices)
        samples = _gather_candidates(samples, indices) if sampling else samples
        nodes = jnp.where(scores > -jnp.inf, _gather_beams(first_children, parents) + children, 0)
        codes = trie.codes[level, nodes]
        cache = jax.tree.map(functools.partial(_gather_beams, indices=parents), cache)

    items = jnp.where(scores > -jnp.inf, trie.items[nodes], -1)
    sort_keys = compute_sort_keys(samples, scores, sampling.temperature) if sampling else scores
    return SearchResults.from_beam(items, scores, sort_keys)


def run_unconstrained_search(
    width: int, model: Weights[SequenceModel], catalogue: Catalogue, batch: SearchBatch
) -> Int[Array, "user beam level"]:
    """Decode as TIGER does: return the most probable IDs, whether or not an item has them."""
    backbone = model.to_module().backbone
    context = backbone.encode_history(catalogue, batch.histories, Dropout(), True)
    user_count = len(batch.masked_nodes)
    codes, ids = jnp.zeros((user_count, 1), jnp.int32), jnp.zeros((user_count, 1, 0), jnp.int32)
    scores, cache = jnp.zeros((user_count, 1)), None
    for level in range(catalogue.ids.shape[1]):
        logits, cache = backbone.decode_step(context, level, codes, cache, Dropout())
        candidates = scores[..., None] + log_softmax(logits)
        indices, parents, codes = _select_top_candidates(candidates, width)
        scores = _gather_candidates(candidates, indices)
        ids = jnp.concatenate([_gather_beams(ids, parents), codes[..., None]], axis=-1)
        cache = jax.tree.map(functools.partial(_gather_beams, indices=parents), cache)
    return ids
