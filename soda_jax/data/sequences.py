"""Ragged arrays of users' item sequences."""

import dataclasses
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool, Int, UInt32

from soda_jax.data.events import IS_TARGET, MISSING_VALUES, TIME, EventColumns, mark_basket_starts


def enumerate_groups(
    lengths: Int[np.ndarray, " group"],
) -> tuple[Int[np.ndarray, " element"], Int[np.ndarray, " element"]]:
    """Return the group index and the position within it of every element of concatenated groups.

    >>> [array.tolist() for array in enumerate_groups(np.array([2, 0, 1]))]
    [[0, 0, 2], [0, 1, 0]]
    """
    groups = np.repeat(np.arange(len(lengths)), lengths)
    return groups, np.arange(len(groups)) - (np.cumsum(lengths) - lengths)[groups]


def hash_users(user_ids: Iterable[str]) -> UInt32[np.ndarray, " user"]:
    return np.fromiter((zlib.crc32(user.encode(errors="replace")) for user in user_ids), np.uint32)


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Sequences of item indices, oldest first, stored as slices of one shared array.

    Attributes:
        events: Item indices. Sequences may overlap in this array and need not cover it.
        starts: Offset of every sequence in `events`.
        lengths: Event count of every sequence.
        users: Hash of the user id of every sequence.
        columns: Further values of every event, aligned with `events`. Consecutive events of a
            sequence with equal times are a basket.
        request_times: For histories with times, the time at which each one's next basket is
            predicted; `UNKNOWN_TIME` for a history without.
    """

    events: Int[np.ndarray, " event"]
    starts: Int[np.ndarray, " sequence"]
    lengths: Int[np.ndarray, " sequence"]
    users: UInt32[np.ndarray, " sequence"]
    columns: EventColumns = dataclasses.field(default_factory=dict)
    request_times: Int[np.ndarray, " sequence"] | None = None

    @classmethod
    def from_lengths(
        cls,
        events: np.ndarray,
        lengths: np.ndarray,
        users: np.ndarray,
        columns: EventColumns | None = None,
        request_times: np.ndarray | None = None,
    ) -> Sequences:
        starts = np.cumsum(lengths) - lengths
        return cls(events, starts, lengths, users, columns or {}, request_times)

    @classmethod
    def from_lists(cls, histories: Sequence[Sequence[int]], user_ids: Iterable[str]) -> Sequences:
        events = np.fromiter((item for history in histories for item in history), np.int32)
        lengths = np.array([len(history) for history in histories], np.int64)
        return cls.from_lengths(events, lengths, hash_users(user_ids))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: np.ndarray | slice) -> Sequences:
        times = None if self.request_times is None else self.request_times[index]
        rows = self.starts[index], self.lengths[index], self.users[index]
        return Sequences(self.events, *rows, self.columns, times)

    def take_latest(self, max_length: int) -> Sequences:
        lengths = np.minimum(self.lengths, max_length)
        starts = self.starts + self.lengths - lengths
        return dataclasses.replace(self, starts=starts, lengths=lengths)

    def compact(self) -> Sequences:
        """Copy the sequences into arrays that hold no other event."""
        return self._take_events(self._get_event_indices(), self.lengths)

    def select_events(self, keep_mask: Bool[np.ndarray, " event"]) -> Sequences:
        """Keep the events in `keep_mask`, which is in the order of `items()`."""
        sequence_indices = np.repeat(np.arange(len(self)), self.lengths)
        lengths = np.bincount(sequence_indices[keep_mask], minlength=len(self))
        return self._take_events(self._get_event_indices()[keep_mask], lengths)

    def _take_events(
        self, indices: Int[np.ndarray, " event"], lengths: Int[np.ndarray, " sequence"]
    ) -> Sequences:
        columns = {name: column[indices] for name, column in self.columns.items()}
        return self.from_lengths(
            self.events[indices], lengths, self.users, columns, self.request_times
        )

    def take_latest_period(self, fraction: float) -> Sequences:
        """Keep about the latest `fraction` of all events, by their times."""
        times = self.get_column(TIME)
        return self.select_events(times >= np.quantile(times, 1 - fraction, method="higher"))

    def drop_negative_feedback(self) -> Sequences:
        return self.select_events(self.get_column(IS_TARGET)) if IS_TARGET in self.columns else self

    def drop_items_from(self, first_index: int) -> Sequences:
        """Remove the events whose item index is at least `first_index`."""
        return self.select_events(self.items() < first_index)

    def append_items(self, suffix: Int[np.ndarray, " suffix"]) -> Sequences:
        """Append the same `suffix` to every sequence, dropping the columns."""
        if not len(suffix):
            return self
        ends = np.repeat(np.cumsum(self.lengths), len(suffix))
        events = np.insert(self.items(), ends, np.tile(suffix, len(self)))
        return Sequences.from_lengths(events, self.lengths + len(suffix), self.users)

    def flatten_events(self) -> tuple[Int[np.ndarray, " event"], Int[np.ndarray, " event"]]:
        """Return the sequence index and the item index of every event."""
        return np.repeat(np.arange(len(self)), self.lengths), self.items()

    def items(self) -> Int[np.ndarray, " event"]:
        """Concatenate the sequences into one array of item indices."""
        return self.events[self._get_event_indices()]

    def _get_event_indices(self) -> Int[np.ndarray, " event"]:
        indices = np.repeat(self.starts - (np.cumsum(self.lengths) - self.lengths), self.lengths)
        indices += np.arange(len(indices))
        return indices

    def get_column(self, name: str) -> np.ndarray:
        """Return a column in the order of `items()`; an absent one holds its missing value."""
        if name not in self.columns:  # Unlike `gather_column`, this builds no index array.
            return np.full(self.lengths.sum(), MISSING_VALUES[name])
        return self.columns[name][self._get_event_indices()]

    def get_request_times(self, indices: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        if self.request_times is None:
            return np.full(indices.shape, MISSING_VALUES[TIME])
        return self.request_times[indices]

    def hide_times(self) -> Sequences:
        """Return the histories as a request without times gives them."""
        columns = {name: column for name, column in self.columns.items() if name != TIME}
        return dataclasses.replace(self, columns=columns, request_times=None)

    def find_end_time(self) -> int | None:
        """Return the time of the latest event, if there is one with a time."""
        latest = self.take_latest(1)
        has_times = TIME in self.columns and latest.lengths.any()
        return int(latest.get_column(TIME).max()) if has_times else None

    def get_basket_positions(self) -> Int[np.ndarray, " event"]:
        """Return each event's position within its basket, in the order of `items()`."""
        if TIME not in self.columns:
            return np.zeros(self.lengths.sum(), np.int32)
        start_mask = mark_basket_starts(self.lengths, self.get_column(TIME))
        indices = np.arange(len(start_mask))
        return (indices - np.maximum.accumulate(indices * start_mask)).astype(np.int32)

    def to_lists(self) -> list[list[int]]:
        ends = self.starts + self.lengths
        return [
            self.events[start:end].tolist() for start, end in zip(self.starts, ends, strict=True)
        ]

    def to_newest_first(self, slot_count: int) -> Int[np.ndarray, "sequence slot"]:
        """Return the latest `slot_count` items of every sequence, newest first, padded with -1."""
        if not len(self.events):
            return np.full((len(self), slot_count), -1, np.int32)
        indices = self.index_newest_first(slot_count)
        return np.where(indices >= 0, self.events[indices], -1)

    def index_newest_first(self, slot_count: int) -> Int[np.ndarray, "sequence slot"]:
        """Return the indices into `events` of what `to_newest_first` returns."""
        offsets = np.arange(slot_count)
        indices = (self.starts + self.lengths - 1)[:, None] - offsets
        return np.where(offsets < self.lengths[:, None], indices, -1)

    def count_items(self, item_count: int) -> Int[np.ndarray, " item"]:
        """Count every item's events, except negative feedback, among `item_count` items."""
        return np.bincount(self.drop_negative_feedback().items(), minlength=item_count)

    def sort_by_popularity(self, item_count: int) -> Int[np.ndarray, " rank"]:
        """Return item indices by descending event count; ties are in index order."""
        return np.argsort(-self.count_items(item_count), kind="stable").astype(np.int32)

    def find_distinct_pairs(self) -> tuple[Int[np.ndarray, " pair"], Int[np.ndarray, " pair"]]:
        """Return `flatten_events()` without duplicates, sorted by sequence and then by item."""
        keys = self._sort_pair_keys()
        return np.divmod(keys[np.diff(keys, prepend=-1) > 0], 1 << 32)

    def _sort_pair_keys(self) -> Int[np.ndarray, " event"]:
        """`np.unique` and `np.isin` hash integers, which is far slower than sorting them."""
        sequence_indices, items = self.flatten_events()
        return np.sort(sequence_indices << 32 | items)

    def contains(
        self, items: Int[np.ndarray, "sequence rank"]
    ) -> Bool[np.ndarray, "sequence rank"]:
        """Return whether `items[i, j]` occurs in sequence `i`."""
        keys = np.append(self._sort_pair_keys(), len(self) << 32)
        query_keys = (np.arange(len(self))[:, None] << 32) + items
        return keys[np.searchsorted(keys, query_keys)] == query_keys
