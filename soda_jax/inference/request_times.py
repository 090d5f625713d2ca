"""Converts the times of a request to the units of a prepared log's `time` column."""

import contextlib
import datetime
import math
import numbers
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from soda_jax.data.events import EPOCH_SECONDS_RANGE, TICKS_PER_SECOND
from soda_jax.errors import SodaError, require

type Time = str | float | datetime.date | np.datetime64

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TICK = datetime.timedelta(seconds=1) / TICKS_PER_SECOND
_MAX_TICKS = 2**62  # So that the difference of two times fits in int64.
_UNITS_PER_SECOND = 1, 10**3, 10**6, 10**9
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = EPOCH_SECONDS_RANGE
_NUMBER_PATTERN = re.compile(r"-?\d{1,30}(\.\d+)?")
# Not of 10 digits, which are also the epoch seconds of 2030 to 2036.
_COMPACT_DATE_PATTERN = re.compile(r"(19|20)\d{6}(\d{4}|\d{6})?")


def parse_times(values: Sequence[Time], source: str) -> Int[np.ndarray, " time"]:
    """Return microseconds since 1970. An error calls `values` `source`.

    >>> parse_times(["1970-01-01T01:00:02+01:00", 1_700_000_000_123], "The history").tolist()
    [2000000, 1700000000123000]
    """
    ticks: list[int] = []
    numbers_by_index: dict[int, float] = {}
    for index, value in enumerate(values):
        try:
            if (number := _to_number(value)) is not None:
                numbers_by_index[index] = number
            ticks.append(_convert_date(value) if number is None else 0)
        except ValueError, TypeError, OverflowError:
            raise SodaError(
                f"{source} has the invalid time {value!r:.60}; expected an ISO 8601 string such "
                "as 2024-01-31T09:30:00Z, or an epoch number."
            ) from None
    number_ticks = _convert_numbers(list(numbers_by_index.values()))
    for index, tick_count in zip(numbers_by_index, number_ticks, strict=True):
        ticks[index] = tick_count
    if ticks:
        index = max(range(len(ticks)), key=lambda index: abs(ticks[index]))
        require(
            abs(ticks[index]) < _MAX_TICKS,
            f"{source} has the time {values[index]!r:.60}, which is out of range; "
            "expected epoch seconds, milliseconds, microseconds or nanoseconds.",
        )
    return np.array(ticks, np.int64)


def _to_number(value: object) -> float | None:
    """Return a finite Python number, or None if `value` is not numeric."""
    if isinstance(value, str):
        if not (match := _NUMBER_PATTERN.fullmatch(value)):
            return None
        return float(value) if match[1] else int(value)
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Real):
        return None
    if not abs(float(value)) < 1e30:
        raise ValueError
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _convert_date(value: object) -> int:
    if isinstance(value, np.datetime64) and not np.isnat(value):
        return int(value.astype("datetime64[us]").astype(np.int64))
    if isinstance(value, str):
        value = datetime.datetime.fromisoformat(value)
    if not isinstance(value, datetime.date):
        raise TypeError
    if not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if value.tzinfo is None:
        value = value.replace(tzinfo=datetime.UTC)
    return math.floor((value - _EPOCH) // _TICK)  # Raises for pandas.NaT, whose quotient is NaN.


def _convert_numbers(values: Sequence[float]) -> list[int]:
    """Apply `prepare`'s rules: compact dates, or else epoch units by magnitude, or else seconds."""
    if all(_COMPACT_DATE_PATTERN.fullmatch(str(value)) for value in values):
        with contextlib.suppress(ValueError):
            return [_convert_date(f"{text[:8]}T{text[8:]:0<6}") for text in map(str, values)]
    units = [_find_epoch_unit(value) for value in values]
    if not all(units):
        units = [1] * len(values)
    return [
        value * TICKS_PER_SECOND // unit
        if isinstance(value, int)
        else round(value * (TICKS_PER_SECOND / unit))
        for value, unit in zip(values, units, strict=True)
    ]


def _find_epoch_unit(value: float) -> int:
    """Return the units per second of an epoch time, or 0 if `value` is not one."""
    for unit in _UNITS_PER_SECOND:
        if value <= 0 or _MIN_EPOCH_SECONDS * unit <= value < _MAX_EPOCH_SECONDS * unit:
            return unit
    return 0
