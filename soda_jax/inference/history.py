"""A request's history, and its conversion to the item indices and columns that search reads."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from soda_jax.data.events import (
    IS_TARGET,
    MISSING_VALUES,
    RATING,
    TIME,
    TYPE,
    UNKNOWN_TIME,
    EventColumns,
    find_basket_order,
)
from soda_jax.data.sequences import Sequences
from soda_jax.errors import SodaError, require
from soda_jax.inference.item_id_map import ItemIdMap
from soda_jax.inference.request_times import Time, parse_times

_MAX_RATING = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class History:
    """A user's events, accepted wherever a list of item ids is.

    A time is an ISO 8601 string, an epoch number, a `datetime`, a `date`, a `numpy.datetime64` or
    a `pandas.Timestamp`. One without a zone is in UTC.

    Attributes:
        items: Item ids: in any order with `times`, and otherwise oldest first.
        times: The time of each item. Items with equal times are a basket.
        time: The time of the request. With `times`, it defaults to the latest of them or the end
            of the run's training data, whichever is later.
        event_types: The type of each event as the log names it, or None.
        ratings: The rating of each event, or None.
        is_target: For each event, false if it is negative feedback, such as a return.
    """

    items: Sequence[str]
    times: Sequence[Time] | None = None
    time: Time | None = None
    event_types: Sequence[str | None] | None = None
    ratings: Sequence[float | None] | None = None
    is_target: Sequence[bool] | None = None


type HistoryLike = History | Sequence[str]


class EncodedHistory(NamedTuple):
    items: list[int]
    columns: EventColumns
    request_time: int = UNKNOWN_TIME


class HistoryEncoder:
    def __init__(self, item_map: ItemIdMap, event_types: Sequence[str], end_time: int | None):
        """`event_types` and `end_time` are those of the run's manifest."""
        self._item_map, self._end_time = item_map, end_time
        self._type_indices = {name: index for index, name in enumerate(event_types)}

    def encode_histories(
        self, requests: Sequence[tuple[str, HistoryLike]], skip_unknown: bool
    ) -> Sequences:
        """Encode pairs of a user id and a history, as `encode_history` does."""
        user_ids = (user for user, _ in requests)
        item_lists = [
            self._item_map.get_indices(history, _describe_history(user), skip_unknown)
            for user, history in requests
            if not isinstance(history, History)
        ]
        if len(item_lists) == len(requests):
            return Sequences.from_lists(item_lists, user_ids)
        return _build_sequences(
            [self.encode_history(user, history, skip_unknown) for user, history in requests],
            user_ids,
        )

    def encode_history(self, user: str, history: HistoryLike, skip_unknown: bool) -> EncodedHistory:
        """Validate `history`, and sort it by time.

        Raises:
            SodaError: If an item id is unknown, or a column or `history.time` is invalid.
        """
        source = _describe_history(user)
        if not isinstance(history, History):
            return EncodedHistory(self._item_map.get_indices(history, source, skip_unknown), {})
        item_ids = _to_list(history.items, "items", source)
        items = self._item_map.get_indices(item_ids, source, skip_unknown)
        columns, time = self._parse_columns(history, len(item_ids), source)
        if len(items) < len(item_ids):
            known_mask = np.array([str(item_id) in self._item_map for item_id in item_ids])
            columns = {name: column[known_mask] for name, column in columns.items()}
        if TIME in columns and items:
            order = np.argsort(columns[TIME], kind="stable")
            items = np.array(items)[order].tolist()
            columns = {name: column[order] for name, column in columns.items()}
            latest_time = int(columns[TIME][-1])
            require(
                time is None or time >= latest_time,
                f"{source} has an event after its `time`, {history.time!r:.60}; "
                "give a later `time`, or omit it.",
            )
            if time is None and self._end_time is not None:
                time = max(latest_time, self._end_time)
        if self._end_time is None:
            columns.pop(TIME, None)
            time = None
        return EncodedHistory(items, columns, UNKNOWN_TIME if time is None else time)

    def _parse_columns(
        self, history: History, item_count: int, source: str
    ) -> tuple[dict[str, np.ndarray], int | None]:
        """Return the columns that `history` has, and its request time if it has one."""

        def get_values(name: str) -> list[Any]:
            values = _to_list(getattr(history, name), name, source)
            require(
                len(values) == item_count,
                f"{source} has {item_count:,} item(s) but {len(values):,} `{name}`; "
                "give one for each item.",
            )
            return values

        columns: dict[str, np.ndarray] = {}
        time = None
        if history.times is not None or history.time is not None:
            times = [] if history.times is None else get_values("times")
            # In one call, because the unit of a number depends on the other numbers.
            ticks = parse_times(times if history.time is None else [*times, history.time], source)
            if history.times is not None:
                columns[TIME] = ticks[:item_count]
            if history.time is not None:
                time = int(ticks[-1])
        if history.event_types is not None:
            names = (None if name is None else str(name) for name in get_values("event_types"))
            indices = [self._type_indices.get(name, -1) for name in names]  # type: ignore[arg-type]
            columns[TYPE] = np.array(indices, np.int32)
        if history.ratings is not None:
            ratings = [_parse_rating(rating, source) for rating in get_values("ratings")]
            columns[RATING] = np.array(ratings, np.float32)
        if history.is_target is not None:
            flags = get_values("is_target")
            require(
                all(isinstance(flag, bool | np.bool_) for flag in flags),
                f"{source} has an `is_target` that is not a boolean; give true or false.",
            )
            columns[IS_TARGET] = np.array(flags, bool)
        return columns, time


def _describe_history(user: str) -> str:
    return f"The history of user {user!r}" if user else "The history"


def _to_list(values: Any, name: str, source: str) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    require(is_list, f"{source} has `{name}` of type {type(values).__name__}; expected a list.")
    return list(values)


def _parse_rating(rating: Any, source: str) -> float:
    """None and NaN are missing ratings."""
    if rating is None:
        return np.nan
    is_number = isinstance(rating, numbers.Real) and not isinstance(rating, bool)
    if not is_number or abs(rating) > _MAX_RATING:
        raise SodaError(f"{source} has the invalid rating {rating!r:.60}; expected a number.")
    return float(rating)


def _build_sequences(histories: Sequence[EncodedHistory], user_ids: Iterable[str]) -> Sequences:
    """Concatenate `histories`, filling the columns that only some have, and order the baskets."""
    sequences = Sequences.from_lists([history.items for history in histories], user_ids)
    events = sequences.events
    columns: dict[str, np.ndarray] = {}
    for history, start in zip(histories, sequences.starts.tolist(), strict=True):
        for name, values in history.columns.items():
            if name not in columns:
                columns[name] = np.full(len(events), MISSING_VALUES[name])
            columns[name][start : start + len(values)] = values
    if TIME in columns and len(events):
        order = find_basket_order(sequences.lengths, events, columns)
        events, columns = events[order], {name: column[order] for name, column in columns.items()}
    times = np.array([history.request_time for history in histories], np.int64)
    request_times = times if (times != UNKNOWN_TIME).any() else None
    return Sequences.from_lengths(
        events, sequences.lengths, sequences.users, columns, request_times
    )
