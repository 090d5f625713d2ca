"""The batch that backbones read, and its construction from histories."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from soda_jax.data.events import TIME, UNKNOWN_TIME, compute_seconds, gather_column, gather_feedback
from soda_jax.data.packing import PackedRows, pack_sequences
from soda_jax.data.sequences import Sequences


class Batch(NamedTuple):
    """User histories packed into fixed-length rows, with the targets to predict from them.

    A row holds one or more contiguous histories, oldest event first, followed by padding.
    A slot holds one event. Target `t` of row `r` is the item that follows slot
    `s = target_slots[r, t]`. Its prediction may depend only on the slots `j <= s` with
    `segments[r, j] == segments[r, s]`; any other slot holds another history or a later event.

    For example, the histories `[4, 9]` and `[7]` with the next items 2 and 5, in a row of 4 slots:

        items         [4, 9, 7, ?]        targets       [2, 5]
        segments      [1, 1, 2, 0]        target_slots  [1, 2]

    One-pass training has as many targets as slots. The targets of one basket share their slot, so
    `target_slots` is `arange(slot_count)` only in a log without baskets or negative feedback.
    Other training, and search, have one target after the last slot of a history.
    Tokenizer steps whose losses read no history have only targets, so `segments` is all 0.

    Entries at padding are in range, so they are safe as indices, but are otherwise unspecified.
    An entire row can be padding. Fields are NumPy arrays on the host and JAX arrays under `jit`.

    Attributes:
        items: Catalogue index of the item in every slot. Padding is marked by `segments`.
        segments: Index of the slot's history within its row, starting at 1; 0 marks padding.
        targets: Catalogue index of the item to predict. All 0 in search, where it is unknown.
        target_slots: Index along the slot axis of the last event before the target.
        users: CRC-32 of the id of the target's user: a hash that can collide, not an index.
            Unspecified in tokenizer pretraining.
        target_mask: False at padding in `targets`, `target_slots` and `users`. Losses must ignore
            those entries.
        columns: The `gap` in seconds since the user's previous event, which is 0 within a basket,
            and the `type`, `rating` and `is_target` of `soda_jax.data.events`. An unknown gap or
            rating is NaN, and an unknown type -1.
        elapsed: Seconds from the event in the target's slot to the request; NaN if unknown.
        times: Seconds from 1970 to the request, to float32's 2 minutes; NaN if unknown.
        soft_items: In distillation, the candidates from which each target was drawn.
        soft_probabilities: Their probabilities. A target of the real log has all of it.
    """

    items: Int[Array | np.ndarray, "row slot"]
    segments: Int[Array | np.ndarray, "row slot"]
    targets: Int[Array | np.ndarray, "row target"]
    target_slots: Int[Array | np.ndarray, "row target"]
    users: UInt32[Array | np.ndarray, "row target"]
    target_mask: Bool[Array | np.ndarray, "row target"]
    columns: Mapping[str, Shaped[Array | np.ndarray, "row slot"]] | None = None
    elapsed: Float[Array | np.ndarray, "row target"] | None = None
    times: Float[Array | np.ndarray, "row target"] | None = None
    soft_items: Int[Array | np.ndarray, "row target candidate"] | None = None
    soft_probabilities: Float[Array | np.ndarray, "row target candidate"] | None = None

    @property
    def target_segments(self) -> Int[Array, "row target"]:
        """The segment of every target's history; unspecified where `target_mask` is False."""
        return jnp.take_along_axis(self.segments, self.target_slots, axis=1)

    def compute_ages(self) -> Int[Array, "row target slot"]:
        """Return each slot's distance back from a target's latest event, which has age 0."""
        return self.target_slots[..., None] - jnp.arange(self.items.shape[1])

    def compute_history_mask(self) -> Bool[Array, "row target slot"]:
        """Return the slots that each target's prediction may depend on."""
        segment_mask = self.target_segments[..., None] == self.segments[:, None]
        return segment_mask & (self.compute_ages() >= 0)

    def compute_causal_mask(self) -> Bool[Array, "row slot slot"]:
        """Return, for each slot, the slots of its history up to and including itself."""
        segments = jnp.asarray(self.segments)
        return (segments[:, :, None] == segments[:, None]) & jnp.tri(segments.shape[1], dtype=bool)


def build_batch(
    histories: Sequences,
    rows: PackedRows,
    targets: Int[np.ndarray, "row target"],
    target_slots: Int[np.ndarray, "row target"],
    users: UInt32[np.ndarray, "row target"],
    target_mask: Bool[np.ndarray, "row target"],
    request_times: Int[np.ndarray, "row target"],
) -> Batch:
    """Gather the items and the columns of packed `histories`."""
    times = gather_column(histories.columns, TIME, rows.sources)
    gaps = compute_seconds(np.roll(times, 1, axis=1), times)
    gaps[np.diff(rows.segments, axis=1, prepend=-1) != 0] = np.nan
    return Batch(
        histories.events[rows.sources],
        rows.segments,
        targets,
        target_slots,
        users,
        target_mask,
        columns={"gap": gaps, **gather_feedback(histories.columns, rows.sources)},
        elapsed=compute_seconds(np.take_along_axis(times, target_slots, 1), request_times),
        times=compute_seconds(np.int64(0), request_times),
    )


def build_history_batch(
    histories: Sequences, sequence_indices: Int[np.ndarray, "row segment"], slot_count: int
) -> Batch:
    """Build a search batch with one unknown target per history; an index of -1 is padding."""
    rows = pack_sequences(histories, sequence_indices, slot_count)
    return build_batch(
        histories,
        rows,
        np.zeros(sequence_indices.shape, np.int32),
        rows.last_slots,
        histories.users[sequence_indices],
        sequence_indices >= 0,
        histories.get_request_times(sequence_indices),
    )


def build_history_columns(
    histories: Sequences, slot_count: int
) -> dict[str, Shaped[np.ndarray, "history slot"]]:
    """Return the columns of `histories.to_newest_first(slot_count)`, as `Query.columns`."""
    indices = histories.index_newest_first(slot_count)
    times = gather_column(histories.columns, TIME, indices)
    request_times = histories.get_request_times(np.arange(len(histories))[:, None])
    baskets = np.zeros(times.shape, np.int32)
    start_mask = (times[:, 1:] != times[:, :-1]) | (times[:, 1:] == UNKNOWN_TIME)
    np.cumsum(start_mask, axis=1, out=baskets[:, 1:])
    feedback = gather_feedback(histories.columns, indices)
    return {"age": compute_seconds(times, request_times), "basket": baskets, **feedback}


def build_target_batch(
    targets: Int[np.ndarray, "row target"],
    users: UInt32[np.ndarray, "row target"],
    target_mask: Bool[np.ndarray, "row target"],
) -> Batch:
    """Build a batch of targets without histories."""
    zeros = np.zeros_like(targets)
    return Batch(zeros, zeros, targets, zeros, users, target_mask)
