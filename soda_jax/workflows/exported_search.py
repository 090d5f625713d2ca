"""A run's search as one function of plain arrays, with no step on the host."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from soda_jax.data.padded_history import (
    PaddedHistory,
    SortedHistory,
    build_latest_batch,
    pad_newest_first,
    sort_history,
)
from soda_jax.inference.ranker import select_beam_width
from soda_jax.inference.recommender import Recommender
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.beam_search import SearchBatch, SearchIndex, run_beam_search
from soda_jax.retrieval.buckets import SMALL_LIST_SIZE
from soda_jax.retrieval.prefix_trie import PrefixTrie
from soda_jax.retrieval.rescoring import Rescorer, run_rescored_search

type RankedItems = tuple[Int[Array, " rank"], Float[Array, " rank"]]

# A scorer's slice of a symbolic length has a static size only if that length is known to cover it.
MIN_SCORER_SLOTS = 1024


class _ExclusionTables(NamedTuple):
    """The levels of all tries, one trie after another."""

    item_nodes: Int[Any, "level item"]
    """-1 for a withdrawn item."""
    leaf_counts: Int[Any, "level node"]

    @classmethod
    def from_tries(cls, tries: tuple[PrefixTrie, ...], item_count: int) -> _ExclusionTables:
        columns, eligible_mask = tries[0].find_items(np.arange(item_count))
        item_nodes = np.vstack([trie.item_nodes[:, columns] for trie in tries])
        leaf_counts = np.vstack([trie.leaf_counts for trie in tries])
        return cls(np.where(eligible_mask, item_nodes, -1), leaf_counts)

    def find_fully_excluded_nodes(self, items: Int[Array, " slot"]) -> Int[Array, "level slot"]:
        """As `PrefixTrie.find_fully_excluded_nodes`, with -1 in any slot."""
        items = jnp.sort(items)
        distinct_mask = (items >= 0) & (jnp.diff(items, prepend=-1) != 0)
        nodes = jnp.sort(jnp.where(distinct_mask, self.item_nodes[:, items], -1))
        # A node occurs once for each excluded leaf, so a full run reaches its last leaf's slot.
        last_slots = (
            jnp.arange(items.shape[0]) + jnp.take_along_axis(self.leaf_counts, nodes, 1) - 1
        )
        last_nodes = jnp.take_along_axis(nodes, last_slots, 1, mode="fill", fill_value=-1)
        return jnp.where(last_nodes == nodes, nodes, -1)


class SearchTables(NamedTuple):
    model: Weights[SequenceModel]
    catalogue: Catalogue
    trie: SearchIndex
    rescorer: Rescorer | None
    exclusion: _ExclusionTables | None
    """None unless seen items are excluded."""
    popular: RankedItems
    """The result for an empty history."""


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    k: int
    width: int
    max_history: int
    item_count: int
    end_time: int | None


def collect_search(
    recommender: Recommender, k: int, exclude_seen: bool
) -> tuple[SearchSettings, SearchTables]:
    """Return all that `recommender.recommend` reads, for a run without added items."""
    searcher, item_count = recommender.searcher, len(recommender.item_ids)
    scope, k = searcher.create_scope(None), min(k, item_count)
    beam = select_beam_width(recommender.beam, k)
    settings = SearchSettings(
        k,
        min(beam, scope.tries[0].item_nodes.shape[1]),
        searcher.bucket_policy.max_history,
        item_count,
        recommender.directory.read_manifest().end_time,
    )
    (popular,) = recommender.recommend([[]], k)
    popular_items = recommender.titles.get_indices(popular.items, "The popular items", False)
    return settings, SearchTables(
        searcher._model,
        searcher._catalogue,
        scope.device_trie,
        searcher._rescorer,
        _ExclusionTables.from_tries(scope.tries, item_count) if exclude_seen else None,
        _pad_ranking(np.array(popular_items, np.int32), np.array(popular.scores, np.float32), k),
    )


def _pad_ranking(items: Int[Any, " rank"], scores: Float[Any, " rank"], k: int) -> RankedItems:
    xp, padding = items.__array_namespace__(), (0, max(k - len(items), 0))
    return (
        xp.pad(items[:k], padding, constant_values=-1),
        xp.pad(scores[:k], padding, constant_values=-np.inf),
    )


@functools.partial(jax.jit, static_argnums=0)
def rank_items(
    settings: SearchSettings, tables: SearchTables, history: SortedHistory
) -> RankedItems:
    """Return the `settings.k` best items for one history, and their scores."""
    length = history.items.shape[0]  # It is padded to whole chunks of `reduce_matches`.
    slot_count = MIN_SCORER_SLOTS + SMALL_LIST_SIZE * (
        jax.core.max_dim(length - MIN_SCORER_SLOTS + SMALL_LIST_SIZE - 1, 0) // SMALL_LIST_SIZE
    )
    seen_items, seen_columns = pad_newest_first(history, slot_count)
    if tables.exclusion:
        masked_nodes, excluded = (
            tables.exclusion.find_fully_excluded_nodes(history.items),
            seen_items,
        )
    else:
        masked_nodes, excluded = (
            jnp.full((tables.catalogue.ids.shape[1], 1), -1),
            jnp.full((1, 1), -1),
        )
    batch = SearchBatch(
        build_latest_batch(history, settings.max_history),
        masked_nodes[None],
        jnp.zeros(1, jnp.int32),
        seen_items,
        seen_columns,
        excluded,
    )
    search: Any = run_rescored_search if tables.rescorer else run_beam_search
    scorers = [tables.rescorer] if tables.rescorer else []
    results = search(
        settings.width, tables.model, tables.catalogue, tables.trie, *scorers, None, 1, batch
    )
    ranking = _pad_ranking(results.items[0, 0], results.scores[0, 0], settings.k)
    is_valid = history.has_valid_times & (jnp.max(history.items) < settings.item_count)
    items, scores = (
        jnp.where(history.items[0] < 0, popular, searched)
        for popular, searched in zip(tables.popular, ranking, strict=True)
    )
    return jnp.where(is_valid, items, -1), jnp.where(is_valid, scores, np.nan)


def search_history(
    settings: SearchSettings, tables: SearchTables, history: PaddedHistory
) -> RankedItems:
    """Return what `Recommender.recommend` does for one history, as item indices."""
    return rank_items(settings, tables, sort_history(history, settings.end_time))
