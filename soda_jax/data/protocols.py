"""Chooses a dataset's evaluation protocol, and splits the dataset by it."""

import dataclasses
import logging

import numpy as np

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import (
    EPOCH_SECONDS_RANGE,
    TICKS_PER_SECOND,
    TIME,
    TYPE,
    find_basket_order,
)
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.data.splits import (
    HELD_OUT_PERCENT,
    SPLITS,
    SplitOffsets,
    find_time_boundaries,
    split_by_time,
    split_by_user,
)
from soda_jax.errors import require

logger = logging.getLogger(__name__)

PROTOCOLS = ("time", "last_item", "user")
_MIN_LAST_ITEM_FRACTION = 0.05
_MIN_USER_SPLIT_COUNT = 100


def split_dataset(
    dataset: Dataset, protocol: str | None = None, boundaries: tuple[int, int] | None = None
) -> Dataset:
    """Split `dataset`, whose events are sorted by user and time, and log the result.

    Args:
        dataset: A dataset without a split.
        protocol: One of `PROTOCOLS`. By default it is "time" for a log with times, and otherwise
            "last_item", unless the sequences are too short for that.
        boundaries: The first times of the validation and the test period.

    Raises:
        SodaError: If `protocol` is unknown or contradicts the data or `boundaries`.
    """
    has_times = TIME in dataset.event_columns
    protocol = protocol or ("time" if has_times else _select_untimed_protocol(dataset))
    require(protocol in PROTOCOLS, f"`split` is {protocol!r}; choose from {', '.join(PROTOCOLS)}.")
    require(
        protocol == "time" or not boundaries,
        f"`split_dates` splits by time, but `split` is {protocol}; omit one of them.",
    )
    require(
        has_times or protocol != "time",
        "`split` is time, but the log has no times; set `columns.time`, or omit `split`.",
    )
    log = Sequences.from_lengths(
        dataset.events, dataset.lengths, dataset.user_hashes, dataset.event_columns
    )
    description = "each user's last two events are held out, in file order where times are equal"
    if protocol == "time":
        boundaries = boundaries or find_time_boundaries(dataset.event_columns[TIME])
        dataset = _apply_offsets(dataset, split_by_time(log, boundaries))
        valid_start, test_start = map(_format_time, boundaries)
        description = f"validation starts at {valid_start} and test at {test_start}"
    elif protocol == "user":
        dataset = _apply_offsets(dataset, split_by_user(log), splits_users=True)
        description = f"{HELD_OUT_PERCENT}% of the users are held out for each split"
    valid_count, test_count = (len(dataset.get_holdout(split).users) for split in SPLITS)
    logger.info(
        f"Split by {protocol} (`split`): {description}. That gives "
        f"{dataset.resolved_offsets[:, 0].sum():,} training events, {valid_count:,} validation "
        f"targets and {test_count:,} test targets."
    )
    return dataset


def _select_untimed_protocol(dataset: Dataset) -> str:
    """In short sessions, holding out two events leaves nothing to train on, or nothing to score."""
    lengths, training_lengths = dataset.lengths, dataset.resolved_offsets[:, 0]
    example_count = np.sum((training_lengths - 1).clip(0))
    scored_user_count = np.sum(training_lengths < lengths)
    lacks_examples = example_count < _MIN_LAST_ITEM_FRACTION * np.sum(lengths - 1)
    lacks_targets = scored_user_count < _MIN_LAST_ITEM_FRACTION * np.sum(lengths > 1)
    is_too_short = lacks_examples or lacks_targets
    return "user" if is_too_short and len(lengths) >= _MIN_USER_SPLIT_COUNT else "last_item"


def _apply_offsets(dataset: Dataset, offsets: SplitOffsets, splits_users: bool = False) -> Dataset:
    """Also put each basket in its canonical order, and the training split's event types first."""
    events, columns, types = dataset.events, dict(dataset.event_columns), dataset.event_types
    if TYPE in columns:  # Otherwise a held-out event's type could shift the others' indices.
        users, positions = enumerate_groups(dataset.lengths)
        training_types = columns[TYPE][positions < offsets[users, 0]]
        type_order = np.argsort(~np.isin(range(len(types)), training_types), kind="stable")
        new_indices = np.array([*np.argsort(type_order), -1], np.int32)  # -1 stays -1.
        columns[TYPE] = new_indices[columns[TYPE]]
        types = [types[index] for index in type_order.tolist()]
    if TIME in columns:
        order = find_basket_order(dataset.lengths, events, columns)
        events, columns = events[order], {name: x[order] for name, x in columns.items()}
    split = dataclasses.replace(
        dataset,
        events=events,
        event_columns=columns,
        event_types=types,
        split_offsets=offsets,
        splits_users=splits_users,
    )
    vars(split)["user_hashes"] = dataset.user_hashes
    return split


def _format_time(time: int) -> str:
    """Return ISO 8601, or the log's number if that is not a date."""
    if 0 <= (seconds := time / TICKS_PER_SECOND) < EPOCH_SECONDS_RANGE[0]:
        return f"{seconds:.12g}"
    return str(np.datetime_as_string(np.datetime64(time, "us"), "auto"))
