"""Runs search over any number of histories, in batches of a few fixed shapes."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from soda_jax.data.batches import build_history_batch, build_history_columns
from soda_jax.data.sequences import Sequences
from soda_jax.errors import require
from soda_jax.kernels.gumbel import Sampling
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.beam_search import (
    SearchBatch,
    SearchIndex,
    SearchResults,
    run_beam_search,
    run_unconstrained_search,
)
from soda_jax.retrieval.buckets import (
    BatchRequirements,
    OfflineBucketPolicy,
    PaddedBatch,
    ServingBucketPolicy,
)
from soda_jax.retrieval.id_groups import GroupedTries, build_tries
from soda_jax.retrieval.mixer import Candidates
from soda_jax.retrieval.prefix_trie import PrefixTrie, TrieArrays
from soda_jax.retrieval.rescoring import (
    Rescorer,
    gather_candidates,
    run_rescored_search,
)
from soda_jax.runtime.compilation import jit_with_sharding, map_concurrently
from soda_jax.runtime.mesh import Mesh
from soda_jax.runtime.progress import show_progress
from soda_jax.tokenization.semantic_ids import check_id_groups, find_rows

MAX_MASKED_ITEMS = 2048
NO_ITEMS = np.zeros(0, np.int32)
_DETAIL_FIELDS = SearchResults._fields[2:]


class Ranking(NamedTuple):
    items: Int[np.ndarray, "user rank"]
    """Padded with -1."""
    scores: Float[np.ndarray, "user rank"]


class SearchScope(NamedTuple):
    """The items that a search may return: those eligible in the tries, except `blocked_items`."""

    tries: tuple[PrefixTrie, ...]
    """Those of `build_tries`, which all have the same items."""
    device_trie: SearchIndex
    blocked_items: Int[np.ndarray, " item"] = NO_ITEMS


class _SearchRequest(NamedTuple):
    histories: Sequences
    beam: int
    scope: SearchScope
    uses_scorers: bool
    excluded_items: Sequences | None = None
    request_indices: Int[np.ndarray, " user"] | None = None
    is_sampled: bool = False
    omitted_fields: tuple[str, ...] = ()
    """Of `SearchResults`, which are not copied to the host."""


def compact_rankings(
    items: Int[np.ndarray, "user rank"], keep_mask: Bool[np.ndarray, "user rank"], k: int
) -> Int[np.ndarray, "user k"]:
    """Move the items in `keep_mask` to the front of each row, and pad with -1.

    >>> compact_rankings(np.array([[4, 5, 6]]), np.array([[False, True, True]]), 3).tolist()
    [[5, 6, -1]]
    """
    order = np.argsort(~keep_mask, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(np.where(keep_mask, items, -1), order, axis=1)


class Searcher:
    def __init__(
        self,
        model: Weights[SequenceModel],
        catalogue: Catalogue,
        mesh: Mesh,
        rescorer: Rescorer | None = None,
        members: Int[np.ndarray, " member"] | None = None,
    ):
        """With sorted `members`, no search returns any other item."""
        self._mesh, self._rescorer = mesh, mesh.shard_arrays(rescorer)
        self._ids, self.item_count = np.asarray(catalogue.ids), len(catalogue.ids)
        catalogue = catalogue._replace(latents=None, collaborative=None)
        self._model, self._catalogue = mesh.shard_arrays((model, catalogue))
        self._variant_counts = mesh.shard_arrays({count: np.int32(count) for count in (1, 2)})
        backbone = model.to_module().backbone
        config, self.group_count = backbone.config, backbone.group_count
        check_id_groups(self._ids if members is None else self._ids[members], self.group_count)
        tries = build_tries(self._ids, self.group_count, members)
        self._device_tries = mesh.shard_arrays(tuple(trie.arrays for trie in tries))
        self._full_scope = self.unrestricted_scope = self._build_scope(tries)
        self.bucket_policy: OfflineBucketPolicy | ServingBucketPolicy = OfflineBucketPolicy(
            config.max_history, 1 if config.one_pass else self._ids.shape[1], mesh.batch_shard_count
        )

    def withdraw_items(self, items: Int[np.ndarray, " item"]) -> Searcher:
        """Return a searcher of equal shapes that returns `items` only in `unrestricted_scope`."""
        searcher, scope = copy.copy(self), self.unrestricted_scope
        searcher._full_scope = self._restrict_scope(scope, None, items) if len(items) else scope
        return searcher

    def _build_scope(self, tries: tuple[PrefixTrie, ...]) -> SearchScope:
        """Copy only the masks to the devices, which have the other arrays."""
        masks = self._mesh.shard_arrays([(x.arrays.item_mask, x.arrays.node_mask) for x in tries])
        arrays: tuple[TrieArrays, ...] = tuple(
            dataclasses.replace(device_trie, item_mask=item_mask, node_mask=node_mask)
            for device_trie, (item_mask, node_mask) in zip(self._device_tries, masks, strict=True)
        )
        is_grouped = self.group_count > 1
        index = GroupedTries(arrays, self._catalogue.ids) if is_grouped else arrays[0]
        return SearchScope(tries, index)

    def _restrict_scope(
        self,
        scope: SearchScope,
        allowed: Int[np.ndarray, " item"] | None,
        blocked: Int[np.ndarray, " item"],
    ) -> SearchScope:
        mask = np.full(self.item_count, allowed is None)
        if allowed is not None:
            mask[allowed] = True
        mask[blocked[blocked < self.item_count]] = mask[scope.blocked_items] = False
        return self.create_masked_scope(mask, scope)

    def create_masked_scope(
        self, mask: Bool[np.ndarray, " item"], within: SearchScope | None = None
    ) -> SearchScope:
        """Restrict a search, or the tries of the scope `within`, to the items in `mask`."""
        tries = (within or self._full_scope).tries
        return self._build_scope(tuple(trie.restrict_items(mask) for trie in tries))

    @functools.cached_property
    def _zero_temperature(self) -> Sampling:
        """Lets a server's ranked and sampled rescoring share their compiled functions."""
        return self._mesh.shard_arrays(Sampling(0.0, np.uint32(0)))

    def create_scope(
        self,
        allowed: Int[np.ndarray, " item"] | None,
        blocked: Int[np.ndarray, " item"] = NO_ITEMS,
        within: SearchScope | None = None,
    ) -> SearchScope:
        """Restrict a search, or the scope `within`, to the `allowed` items except `blocked`.

        A short block list is masked for each user, as seen items are, and costs no pass over the
        catalogue.
        """
        scope = within or self._full_scope
        if allowed is None and len(blocked) <= MAX_MASKED_ITEMS:
            blocked = np.concatenate([scope.blocked_items, blocked], dtype=np.int32)
            return scope._replace(blocked_items=blocked)
        return self._restrict_scope(scope, allowed, blocked)

    def create_new_item_searcher(self, new_ids: Int[np.ndarray, "new level"]) -> Searcher:
        """Return a searcher without scorers over new items alone, indexed after the trained ones.

        A new ID may equal a trained item's. Histories must contain only trained items.
        """
        ids: Any = np.vstack([self._ids, new_ids])
        members = np.arange(len(self._ids), len(ids), dtype=np.int32)
        return Searcher(self._model, self._catalogue._replace(ids=ids), self._mesh, None, members)

    def search(
        self,
        histories: Sequences,
        beam: int,
        excluded_items: Sequences | None = None,
        **options: Any,
    ) -> Ranking:
        """Return only the items and scores of `search_with_details`."""
        results = self.search_with_details(
            histories, beam, excluded_items, omitted_fields=_DETAIL_FIELDS, **options
        )
        return Ranking(results.items, results.scores)

    def search_with_details(
        self,
        histories: Sequences,
        beam: int,
        excluded_items: Sequences | None = None,
        *,
        sampling: Sampling | None = None,
        rescore: bool = True,
        scope: SearchScope | None = None,
        request_indices: Int[np.ndarray, " user"] | None = None,
        omitted_fields: tuple[str, ...] = (),
    ) -> SearchResults:
        """Rank `beam` items for each history, or with `sampling` draw them without replacement.

        A history's draws depend on the seed and its entry of `request_indices`, which by default
        is its index. `omitted_fields` are None in the result.
        """
        scope, uses_scorers = scope or self._full_scope, rescore and bool(self._rescorer)
        arguments = excluded_items, request_indices, bool(sampling), omitted_fields
        request = _SearchRequest(histories, beam, scope, uses_scorers, *arguments)
        return self._search_variants(request, sampling, 1)[0]

    def search_with_and_without_seen(
        self,
        histories: Sequences,
        beam: int,
        *,
        sampling: Sampling | None = None,
        rescore: bool = True,
    ) -> tuple[Ranking, Ranking]:
        """Return `search` with seen items ranked, then excluded. Each history is encoded once."""
        uses_scorers = rescore and bool(self._rescorer)
        arguments = histories, None, bool(sampling), _DETAIL_FIELDS
        request = _SearchRequest(histories, beam, self._full_scope, uses_scorers, *arguments)
        without_seen, with_seen = self._search_variants(request, sampling, 2)
        return Ranking(*with_seen[:2]), Ranking(*without_seen[:2])

    def _search_variants(
        self, request: _SearchRequest, sampling: Sampling | None, variant_count: int
    ) -> list[SearchResults]:
        sampling, count = self._mesh.shard_arrays(sampling), self._variant_counts[variant_count]
        if request.uses_scorers:
            if not sampling and isinstance(self.bucket_policy, ServingBucketPolicy):
                sampling = self._zero_temperature
            arguments = self._rescorer, sampling, count
            results = self._run_batches(run_rescored_search, request, *arguments)
        else:
            results = self._run_batches(run_beam_search, request, sampling, count)
        return [
            jax.tree.map(operator.itemgetter(np.s_[:, index]), results)
            for index in range(variant_count)
        ]

    def gather_candidates(self, histories: Sequences, beam: int) -> Candidates:
        """Return what rescoring chooses from, seen items included."""
        request = _SearchRequest(histories, beam, self._full_scope, uses_scorers=True)
        return self._run_batches(gather_candidates, request, self._rescorer)

    def generate_ids(self, histories: Sequences, beam: int) -> Int[np.ndarray, "user rank level"]:
        """Return the most probable IDs, including any that no item has."""
        require(
            self.group_count == 1,
            f"This model decodes {self.group_count} independent groups of codes, whose most "
            "probable combinations belong to no item; remove `constrained=False`.",
        )
        request = _SearchRequest(histories, beam, self._full_scope, uses_scorers=False)
        return self._run_batches(run_unconstrained_search, request)

    def find_items(self, ids: Int[np.ndarray, "*batch level"]) -> Int[np.ndarray, "*batch"]:
        """Return the item with each ID, or -1."""
        return find_rows(self._ids, ids)

    def _run_batches(
        self, search: Callable[..., Any], request: _SearchRequest, *arguments: Any
    ) -> Any:
        """Return the outputs of `search`, with one row per history."""
        require(request.beam > 0, f"`beam` is {request.beam}; set it to 1 or more.")
        histories, scope, empty = request.histories, request.scope, request.histories.take_latest(0)
        width = min(request.beam, self._full_scope.tries[0].item_nodes.shape[1])
        seen_items = histories if request.uses_scorers else empty
        excluded_items = empty if request.excluded_items is None else request.excluded_items
        requirements = BatchRequirements(
            histories.lengths,
            np.maximum(seen_items.lengths, excluded_items.lengths + len(scope.blocked_items)),
            width,
            request.is_sampled,
        )
        truncated = histories.take_latest(self.bucket_policy.max_history)
        jitted = jit_with_sharding(search, self._mesh, static=1)

        def run_batch(padded: PaddedBatch) -> tuple[Int[np.ndarray, " user"], Any]:
            users = padded.users[padded.users >= 0]
            rows = np.resize(users, len(padded.users))
            excluded = excluded_items[rows].append_items(scope.blocked_items)
            batch_scope = scope
            if excluded.lengths.max() > padded.list_slots:  # A server's largest shape, of one user.
                batch_scope = self._restrict_scope(scope, None, excluded.items())
                excluded = empty[rows]
            indices = rows if request.request_indices is None else request.request_indices[rows]
            scorer_slots = padded.list_slots if request.uses_scorers else 1
            masked_nodes = [
                trie.find_fully_excluded_nodes(excluded, padded.list_slots)
                for trie in batch_scope.tries
            ]
            batch = SearchBatch(
                build_history_batch(truncated, padded.users, padded.history_slots),
                np.concatenate(masked_nodes, axis=1),
                indices.astype(np.int32),
                seen_items[rows].to_newest_first(scorer_slots),
                build_history_columns(seen_items[rows], scorer_slots),
                excluded.to_newest_first(scorer_slots),
            )
            batch = self._mesh.shard_batch(batch)
            trie = () if search is run_unconstrained_search else (batch_scope.device_trie,)
            outputs = jitted(width, self._model, self._catalogue, *trie, *arguments, batch)
            if request.omitted_fields:
                outputs = outputs._replace(**dict.fromkeys(request.omitted_fields))
            return users, jax.tree.map(lambda array: np.asarray(array)[: len(users)], outputs)

        batches = list(self.bucket_policy.iterate_batches(requirements))
        if len(batches) == 1:
            return run_batch(batches[0])[1]
        results = []
        with show_progress("Searching", len(histories)) as advance:
            for result in map_concurrently(self._mesh, run_batch, batches):
                results.append(result)
                advance(len(result[0]))
        users, outputs = jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)
        order = np.argsort(users)
        return jax.tree.map(lambda array: array[order], outputs)
