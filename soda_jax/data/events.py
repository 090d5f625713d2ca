"""The names and units of an event's columns, and the order of events within a basket."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float, Int

from soda_jax.kernels.hashing import mix_bits

type EventColumns = Mapping[str, np.ndarray]
"""Arrays with one value per event, under the names below. A log may lack any of them."""

TIME = "time"
"""Microseconds since 1970 in UTC, as int64. A number that is not a date counts as seconds."""
TYPE = "type"
"""An index into `Dataset.event_types`, as int32."""
RATING = "rating"
"""As float32."""
IS_TARGET = "is_target"
"""False for negative feedback, which stays in histories but is never predicted."""

TICKS_PER_SECOND = 10**6
EPOCH_SECONDS_RANGE = 10**8, 10**10
"""From 1973 to 2286. A smaller number is not a date, and a larger one has a finer unit."""
UNKNOWN_TIME = np.iinfo(np.int64).min
MISSING_VALUES: Mapping[str, np.generic] = {
    TIME: np.int64(UNKNOWN_TIME),
    TYPE: np.int32(-1),
    RATING: np.float32(np.nan),
    IS_TARGET: np.True_,
}
"""What a column holds for an event without a value, in the column's dtype."""


def gather_column(columns: EventColumns, name: str, indices: np.ndarray) -> np.ndarray:
    """Return `columns[name][indices]`; an absent column holds its missing value."""
    if name in columns:
        return columns[name][indices]
    return np.full(indices.shape, MISSING_VALUES[name])


def gather_feedback(columns: EventColumns, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Gather all columns but the time, so that compiled functions get one structure."""
    return {name: gather_column(columns, name, indices) for name in (TYPE, RATING, IS_TARGET)}


def compute_seconds(
    starts: Int[np.ndarray | np.int64, "*#batch"], ends: Int[np.ndarray, "*#batch"]
) -> Float[np.ndarray, "*batch"]:
    """Return `ends - starts` in seconds, and NaN where either time is unknown."""
    known_mask = (starts != UNKNOWN_TIME) & (ends != UNKNOWN_TIME)
    return np.where(known_mask, (ends - starts) / TICKS_PER_SECOND, np.nan).astype(np.float32)


def mark_basket_starts(
    lengths: Int[np.ndarray, " sequence"], times: Int[np.ndarray, " event"]
) -> Bool[np.ndarray, " event"]:
    """Mark the first event of each basket: of each run of equal, known times in a sequence."""
    start_mask = times == UNKNOWN_TIME
    start_mask[1:] |= times[1:] != times[:-1]
    start_mask[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    return start_mask


def find_basket_order(
    lengths: Int[np.ndarray, " sequence"], items: Int[np.ndarray, " event"], columns: EventColumns
) -> Int[np.ndarray, " event"]:
    """Return a permutation within baskets whose result does not depend on their input order.

    The order is a hash of item and time, so a truncated basket is an unbiased sample of its items.

    >>> times = {TIME: np.array([1, 1, 1, 2])}
    >>> first, second = np.array([4, 5, 6, 7]), np.array([6, 4, 5, 7])
    >>> first[find_basket_order(np.array([4]), first, times)].tolist() == second[
    ...     find_basket_order(np.array([4]), second, times)
    ... ].tolist()
    True
    """
    times, order = columns[TIME], np.arange(len(items))
    start_mask = mark_basket_starts(lengths, times)
    members = np.flatnonzero(~(start_mask & np.append(start_mask[1:], True)))
    # For one time the hash is a bijection, so only the events of one item have equal keys.
    hashes = mix_bits(items[members].astype(np.uint32) ^ mix_bits(times[members].astype(np.uint32)))
    keys = np.cumsum(start_mask[members]) << 32 | hashes
    key_order = np.argsort(keys)
    order[members], keys = members[key_order], keys[key_order]
    tied = np.zeros(len(keys), bool)
    tied[1:] = keys[1:] == keys[:-1]
    tied[:-1] |= tied[1:]
    events = order[members[tied]]
    tie_breakers = [columns[name][events] for name in sorted(columns)]
    order[members[tied]] = events[np.lexsort([*tie_breakers, keys[tied]])]
    return order
