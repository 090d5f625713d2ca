"""Training, validation and test splits: by time, by each user's last items, or by user."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from soda_jax.data.events import IS_TARGET, TIME
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.errors import require
from soda_jax.kernels.hashing import mix_bits

SPLITS = ("valid", "test")
HELD_OUT_PERCENT = 10
"""Of the events or the users, in each of the two held-out splits."""

type SplitOffsets = Int[np.ndarray, "user 2"]
"""Every user's event count before the validation split and before the test split."""


class Holdout(NamedTuple):
    """The targets of one split, grouped by user and oldest first.

    Attributes:
        histories: All of the user's events before each target, with the target's time.
        targets: The distinct items of each target, which is one basket.
        users: The index in the log of each target's user.
    """

    histories: Sequences
    targets: Sequences
    users: Int[np.ndarray, " target"]


def find_time_boundaries(times: Int[np.ndarray, " event"]) -> tuple[int, int]:
    """Return the first times of the validation and the test period.

    Where many events share a time, a period grows or shrinks so that none of the three is empty.

    >>> find_time_boundaries(np.arange(100)), find_time_boundaries(np.repeat([1, 2, 3], [1, 1, 98]))
    ((80, 90), (2, 3))
    """
    held_out_count = max(len(times) * HELD_OUT_PERCENT // 100, 1)
    ranks = np.maximum(len(times) - held_out_count * np.array([2, 1]), 0)
    valid_start, test_start = np.partition(times, ranks)[ranks].tolist()
    if valid_start == test_start:
        valid_start = int(np.max(times, where=times < test_start, initial=times.min()))
    if valid_start == times.min():
        later_times = [*np.unique(times)[1:3].tolist(), *[int(times.max()) + 1] * 2]
        valid_start, test_start = later_times[0], max(later_times[1], test_start)
    return valid_start, test_start


def split_by_time(log: Sequences, boundaries: tuple[int, int]) -> SplitOffsets:
    users, times = np.repeat(np.arange(len(log)), log.lengths), log.get_column(TIME)
    return np.column_stack(
        [np.bincount(users[times < boundary], minlength=len(log)) for boundary in boundaries]
    )


def split_by_user(log: Sequences) -> SplitOffsets:
    """Hold out whole users, chosen by a hash of their ids."""
    percentiles = mix_bits(log.users) % 100
    return log.lengths[:, None] * (percentiles[:, None] >= HELD_OUT_PERCENT * np.array([2, 1]))


def split_by_last_item(log: Sequences) -> SplitOffsets:
    """Hold out the last two possible targets of every user who has two after a first event."""
    if IS_TARGET not in log.columns:
        return log.lengths[:, None] - (log.lengths >= 3)[:, None] * np.array([2, 1])
    users, positions = enumerate_groups(log.lengths)
    target_mask = log.get_column(IS_TARGET) & (positions > 0)
    counts = np.bincount(users[target_mask], minlength=len(log))
    offsets = np.repeat(log.lengths[:, None], 2, axis=1)
    offsets[counts >= 2] = positions[target_mask][np.cumsum(counts)[counts >= 2, None] - [2, 1]]
    return offsets


def get_split_index(split: str) -> int:
    require(split in SPLITS, f"`split` is {split!r}; choose valid or test.")
    return SPLITS.index(split)


def get_events_before(log: Sequences, offsets: SplitOffsets, split: str) -> Sequences:
    """Copy the events before `split`, so that the result holds none of its events."""
    return dataclasses.replace(log, lengths=offsets[:, get_split_index(split)].copy()).compact()


def get_holdout(
    log: Sequences, offsets: SplitOffsets, split: str, first_only: bool = False
) -> Holdout:
    """Return every basket in `split` that has a history, or only each user's first event there.

    No basket may span two splits.
    """
    starts, ends = np.column_stack([offsets, log.lengths]).T[get_split_index(split) :][:2]
    ends = np.minimum(ends, starts + 1) if first_only else ends
    period = dataclasses.replace(log, starts=log.starts + starts, lengths=ends - starts)
    users, positions = enumerate_groups(period.lengths)
    history_lengths = starts[users] + positions - period.get_basket_positions()
    target_mask = (history_lengths > 0) & period.get_column(IS_TARGET)
    keys, event_counts = np.unique((users << 32 | history_lengths)[target_mask], return_counts=True)
    users, history_lengths = np.divmod(keys, 1 << 32)
    events = Sequences.from_lengths(period.items()[target_mask], event_counts, log.users[users])
    baskets, items = events.find_distinct_pairs()

    histories = dataclasses.replace(log[users], lengths=history_lengths)
    if TIME in log.columns:
        times = log.columns[TIME][histories.starts + history_lengths]
        histories = dataclasses.replace(histories, request_times=times)
    basket_sizes = np.bincount(baskets, minlength=len(users))
    targets = Sequences.from_lengths(items.astype(np.int32), basket_sizes, histories.users)
    return Holdout(histories, targets, users)
