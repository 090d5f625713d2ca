"""The items that a request may return, given its filter, its lists and the withdrawals."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from soda_jax.inference.conditions import Condition, parse_condition
from soda_jax.inference.item_id_map import ItemIdMap
from soda_jax.inference.options import Options
from soda_jax.inference.stored_log import StoredLog
from soda_jax.retrieval.searcher import NO_ITEMS, Searcher, SearchScope

# A compiled filter takes about 17 bytes an item, so the cache holds 570 MB at most, or 4 filters.
_MAX_CACHED_ITEMS, _CACHE_SIZE_RANGE = 2**25, (4, 256)


class EligibleItems(NamedTuple):
    """The items in `mask`, except `blocked`."""

    mask: Bool[np.ndarray, " item"]
    """Of the trained items, and then the added ones. It may be shared, so it is never written."""
    scope: SearchScope
    """Of the eligible trained items."""
    is_restricted: bool
    """Whether any item may be ineligible."""
    blocked: Int[np.ndarray, " blocked"] = NO_ITEMS

    def contains(self, items: Int[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch"]:
        mask = self.mask[items]
        return mask & ~np.isin(items, self.blocked) if len(self.blocked) else mask


def _restrict_items(searcher: Searcher, mask: Bool[np.ndarray, " item"]) -> EligibleItems:
    return EligibleItems(mask, searcher.create_masked_scope(mask[: searcher.item_count]), True)


class EligibilityResolver:
    def __init__(
        self,
        item_map: ItemIdMap,
        log: StoredLog,
        searcher: Searcher,
        withdrawn: Int[np.ndarray, " withdrawn"],
    ):
        """`searcher` must be the result of `withdraw_items(withdrawn)`."""
        self._item_map, self._searcher = item_map, searcher
        available_mask = np.ones(len(item_map), bool)
        available_mask[withdrawn] = False
        self.available = EligibleItems(
            available_mask, searcher.create_scope(None), bool(len(withdrawn))
        )

        # A cached method would form a reference cycle, which keeps a replaced model in memory.
        @functools.lru_cache(int(np.clip(_MAX_CACHED_ITEMS // len(item_map), *_CACHE_SIZE_RANGE)))
        def compile_filter(conditions: tuple[Condition, ...]) -> EligibleItems:
            masks = map(log.attributes.mark_matching_items, conditions)
            mask = functools.reduce(np.logical_and, masks, available_mask)
            return _restrict_items(searcher, mask)

        self._compile_filter = compile_filter

    def resolve_items(self, options: Options) -> EligibleItems:
        """Raises `SodaError` if `options` has an unknown attribute or item id."""

        def get_indices(item_ids: Sequence[str], name: str) -> Int[np.ndarray, " item"]:
            indices = self._item_map.get_indices(item_ids, f"The {name} list", options.skip_unknown)
            return np.array(indices, np.int32)

        eligible = self.available
        if options.filter:
            eligible = self._compile_filter(
                tuple(sorted(set(map(parse_condition, options.filter))))
            )
        if options.allow is not None:
            eligible = self.allow_items(get_indices(options.allow, "allow"), eligible)
        if not len(blocked := get_indices(options.block, "block")):
            return eligible
        blocked = np.unique(blocked)
        trained = blocked[blocked < self._searcher.item_count]
        scope = self._searcher.create_scope(None, trained, within=eligible.scope)
        return EligibleItems(eligible.mask, scope, True, blocked)

    def allow_items(self, items: Int[np.ndarray, " item"], within: EligibleItems) -> EligibleItems:
        mask = np.zeros(len(within.mask), bool)
        mask[items] = within.contains(items)
        return _restrict_items(self._searcher, mask)
