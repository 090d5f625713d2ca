"""Builds what search reads of one history under `jit`, from arrays whose length may be symbolic.

The results equal those that `HistoryEncoder` and `soda_jax.data.batches` build on the host, where
histories are ragged.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from soda_jax.data.batches import Batch
from soda_jax.data.events import (
    IS_TARGET,
    MISSING_VALUES,
    RATING,
    TICKS_PER_SECOND,
    TYPE,
    UNKNOWN_TIME,
)
from soda_jax.kernels.hashing import mix_bits


class PaddedHistory(NamedTuple):
    """A time is the two words of its int64, low first, so that a caller needs no 64-bit mode."""

    items: Int[Array, " slot"]
    """Any slot with a negative item is padding."""
    user: UInt32[Array, ""]
    times: Int[Array, "slot 2"] | None = None
    time: Int[Array, " 2"] | None = None
    event_types: Int[Array, " slot"] | None = None
    ratings: Float[Array, " slot"] | None = None
    is_target: Bool[Array, " slot"] | None = None


class SortedHistory(NamedTuple):
    """Events are newest first, and followed by padding."""

    items: Int[Array, " slot"]
    user: UInt32[Array, ""]
    columns: dict[str, Shaped[Array, " slot"]]
    """Those of `Query.columns`, and the `gap` of `Batch.columns`."""
    request_seconds: Float[Array, ""]
    has_valid_times: Bool[Array, ""]
    """False if only some events have a time, or if one is later than the request."""


def _join_words(words: Int[Array, "*batch 2"]) -> Int[Array, "*batch"]:
    low_words = words[..., 0].astype(jnp.uint32).astype(jnp.int64)
    return words[..., 1].astype(jnp.int64) << 32 | low_words


def _compute_seconds(starts: Int[Array, "*#batch"], ends: Array) -> Float[Array, "*batch"]:
    known_mask = (starts != UNKNOWN_TIME) & (ends != UNKNOWN_TIME)
    return jnp.where(known_mask, (ends - starts) / TICKS_PER_SECOND, np.nan).astype(jnp.float32)


def sort_history(history: PaddedHistory, end_time: int | None) -> SortedHistory:
    """Order the events and their baskets, and derive durations. `end_time` is the run's."""
    items, event_mask = history.items, history.items >= 0
    given = {TYPE: history.event_types, RATING: history.ratings, IS_TARGET: history.is_target}
    feedback = [
        jnp.full(items.shape, np.asarray(MISSING_VALUES[name])) if column is None else column
        for name, column in given.items()
    ]
    slots = jnp.arange(items.shape[0], dtype=jnp.uint32)
    with jax.enable_x64(True):
        times, time = jnp.full(items.shape, UNKNOWN_TIME), jnp.asarray(UNKNOWN_TIME)
        if history.times is not None and history.time is not None:
            times = jnp.where(event_mask, _join_words(history.times), UNKNOWN_TIME)
            time = _join_words(history.time)
        timed_mask, latest_time = times != UNKNOWN_TIME, jnp.max(times)
        if end_time is not None:
            needs_default = (time == UNKNOWN_TIME) & timed_mask.any()
            time = jnp.where(needs_default, jnp.maximum(latest_time, end_time), time)
        has_valid_times = ~timed_mask.any() | (
            jnp.all(timed_mask == event_mask) & (latest_time <= time)
        )

        # The keys of `find_basket_order`. Events without times stay in the order given.
        hashes = mix_bits(items.astype(jnp.uint32) ^ mix_bits(times.astype(jnp.uint32)))
        keys = event_mask, times, jnp.where(timed_mask, hashes, slots), *feedback
        _, times, _, *feedback, items = (
            x[::-1] for x in jax.lax.sort((*keys, jnp.maximum(items, -1)), num_keys=len(keys))
        )
        start_mask = (times != jnp.roll(times, 1)) | (times == UNKNOWN_TIME)
        durations = {
            "age": _compute_seconds(times, time),
            "gap": _compute_seconds(jnp.append(times[1:], UNKNOWN_TIME), times),
        }
        request_seconds = _compute_seconds(jnp.zeros_like(time), time)
    baskets = jnp.cumsum(start_mask & (slots > 0), dtype=jnp.int32)
    columns = {"basket": baskets, **dict(zip(given, feedback, strict=True))}
    return SortedHistory(items, history.user, columns | durations, request_seconds, has_valid_times)


def build_latest_batch(history: SortedHistory, slot_count: int) -> Batch:
    """Return the latest `slot_count` events as `build_history_batch` does, in a batch of 1 row."""
    length = jnp.clip(jnp.sum(history.items >= 0), 1, slot_count)
    slots = jnp.arange(slot_count)[None]
    indices = jnp.maximum(length - 1 - slots, 0)
    columns = {name: history.columns[name][indices] for name in ("gap", TYPE, RATING, IS_TARGET)}
    columns["gap"] = jnp.where((slots > 0) & (slots < length), columns["gap"], np.nan)
    return Batch(
        items=jnp.maximum(history.items[indices], 0),
        segments=(slots < length).astype(jnp.int32),
        targets=jnp.zeros((1, 1), jnp.int32),
        target_slots=(length - 1).reshape(1, 1),
        users=history.user.reshape(1, 1),
        target_mask=jnp.ones((1, 1), bool),
        columns=columns,
        elapsed=history.columns["age"][0].reshape(1, 1),
        times=history.request_seconds.reshape(1, 1),
    )


def pad_newest_first(
    history: SortedHistory, slot_count: int
) -> tuple[Int[Array, "1 slot"], dict[str, Shaped[Array, "1 slot"]]]:
    """Return `Query.history` and `Query.columns`, for a `slot_count` that covers all events."""
    slots, length = jnp.arange(slot_count)[None], history.items.shape[0]
    indices = jnp.minimum(slots, length - 1)
    columns = {name: column[indices] for name, column in history.columns.items() if name != "gap"}
    return jnp.where(slots < length, history.items[indices], -1), columns
