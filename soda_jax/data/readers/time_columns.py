"""Selection of the column, or the pair of columns, that gives each event its most precise time."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from soda_jax.data.columns import NO_COLUMN, Columns
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.tables import (
    NESTED_TYPES,
    Database,
    build_number_sql,
    build_text_sql,
    find_column,
    get_column_type,
    normalize_column_name,
)
from soda_jax.data.readers.times import UnparseableTimeError, infer_timestamp_format
from soda_jax.errors import require

_TIME_COLUMN_NAMES = (
    ("timestamp", "unixreviewtime", "datetime", "eventtime", "createdat", "ts"),
    ("date",),
    ("eventdate", "orderdate", "purchasedate", "invoicedate", "transactiondate"),
    ("time",),
    ("timems", "timestampms", "eventtimestamp", "ordertime", "purchasetime"),
)
_NON_TIME_COLUMN_NAMES = ("score", "price", "rating", "overall", "quantity", "event", "eventtype")
# These two patterns search lowercase names whose words are separated by spaces.
_TIME_NAME_PATTERN = re.compile(
    r"time\b|\btime(?!s\b)|stamp|\b(hour|hourmin|ts|epoch|unix|millis)\b| at$"
)
_OTHER_TIME_NAME_PATTERN = re.compile(
    r"watch|play|dwell|duration|spent|deliver|ship|updat|modif|zone|on page"
    r"|\b(life|run|lead|load|read|reading|wait|response|first|full|part|on) ?time"
)
# Diginetica's `timeframe` counts milliseconds from the start of the session.
_MICROSECONDS_BY_OFFSET_NAME = {"timeframe": 10**3, "hour": 3600 * 10**6, "hourofday": 3600 * 10**6}
_MICROSECONDS_PER_DAY = 86400 * 10**6
_SAMPLE_ROW_COUNT = 10_000


class TimeColumn(NamedTuple):
    name: str
    """The column, or the first of two."""
    description: str
    text_sql: str
    """The time as text, from the table `raw`."""
    format: str | None


def _is_time_name(column: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", column.split(":")[0]).lower()
    return bool(_TIME_NAME_PATTERN.search(words)) and not _OTHER_TIME_NAME_PATTERN.search(words)


def _is_true_of_sample(database: Database, condition_sql: str) -> bool:
    """Return whether the condition holds in the first rows for which it is not NULL."""
    return bool(
        database.sql(f"""
            SELECT bool_and(result) FROM (SELECT {condition_sql} AS result FROM raw
            WHERE ({condition_sql}) IS NOT NULL LIMIT {_SAMPLE_ROW_COUNT})""").fetchall()[0][0]
    )


def _join_date_and_clock(
    database: Database, source: Source, date: str, clock: str, time_format: str | None
) -> TimeColumn:
    date_sql, clock_sql = (build_text_sql(database, source, name) for name in (date, clock))
    date_sql = f"regexp_replace({date_sql}, '[ T]00:00:00([.+]0+|Z)?$', '')"
    text_sql = f"({date_sql} || coalesce(' ' || {clock_sql}, ''))"
    return TimeColumn(date, f"{date} and {clock}", text_sql, time_format)


def _refine_date(
    database: Database, source: Source, date: TimeColumn, sql_by_column: dict[str, str]
) -> TimeColumn:
    """If `date` has whole days only, prefer or add the one column that tells times within a day."""
    parsed = infer_timestamp_format(database, source, "raw", date.text_sql, date.format)
    day_sql = parsed.microseconds_sql
    if not _is_true_of_sample(database, f"{day_sql} % {_MICROSECONDS_PER_DAY} = 0"):
        return date
    timestamps, offsets, unresolved_columns = [], [], []
    for column, text_sql in sql_by_column.items():
        if unit := _MICROSECONDS_BY_OFFSET_NAME.get(normalize_column_name(column)):
            offset_sql = f"coalesce(TRY_CAST({build_number_sql(text_sql)} * {unit} AS BIGINT), 0)"
            if _is_true_of_sample(database, f"{offset_sql} < {_MICROSECONDS_PER_DAY}"):
                sum_sql = f"CAST(make_timestamp({day_sql} + {offset_sql}) AS VARCHAR)"
                offsets.append(TimeColumn(date.name, f"{date.name} and {column}", sum_sql, None))
                continue
        try:
            other = infer_timestamp_format(database, source, "raw", text_sql, None)
        except UnparseableTimeError:
            continue
        other_sql = other.microseconds_sql
        # A local date and a UTC timestamp can be up to a day apart.
        is_same_day_sql = f"({other_sql} - {day_sql}) / {_MICROSECONDS_PER_DAY} BETWEEN -1 AND 2"
        if other.is_date and _is_true_of_sample(database, is_same_day_sql):
            if not _is_true_of_sample(database, f"{other_sql} % {_MICROSECONDS_PER_DAY} = 0"):
                timestamps.append(TimeColumn(column, column, text_sql, None))
        elif not other.is_date or normalize_column_name(column) == "time":
            unresolved_columns.append(column)
    candidates = timestamps or offsets
    names = [time.name for time in timestamps] or unresolved_columns or list(sql_by_column)
    require(
        len(candidates) == 1 or not (candidates or unresolved_columns),
        f"{source} has days in {date.name}, and possibly finer times in {' and '.join(names)}; "
        "choose one of these columns with `columns.time`.",
    )
    return candidates[0] if candidates else date


def find_time_column(
    database: Database, source: Source, column_names: Sequence[str], columns: Columns
) -> TimeColumn | None:
    """Return the log's time among `column_names`, the columns that have no other role."""
    requested_name = columns.time
    if requested_name == NO_COLUMN:
        return None
    if requested_name and requested_name not in column_names and requested_name.count(",") == 1:
        date, clock = (
            str(find_column(source, column_names, (), "columns.time", name))
            for name in requested_name.split(",")
        )
        return _join_date_and_clock(database, source, date, clock, columns.time_format)
    sql_by_column = {
        column: build_text_sql(database, source, column)
        for column in column_names
        if requested_name is None
        and _is_time_name(column)
        and get_column_type(database, column) not in NESTED_TYPES
    }
    clocks = [
        column
        for column, sql in sql_by_column.items()
        if _is_true_of_sample(database, rf"regexp_matches({sql}, '^\d\d?:\d\d')")
    ]
    other_names = [column for column in column_names if column not in clocks]
    name = find_column(source, other_names, _TIME_COLUMN_NAMES, "columns.time", requested_name)
    if name is None:
        candidates = [
            name
            for name in column_names
            if normalize_column_name(name) not in _NON_TIME_COLUMN_NAMES
        ]
        require(
            not candidates,
            f"{source} has no recognized time column; set `columns.time` to one of "
            f"{', '.join(candidates)}, or to {NO_COLUMN!r} to use the row order.",
        )
        return None
    time = TimeColumn(name, name, build_text_sql(database, source, name), columns.time_format)
    is_day_sql = rf"NOT regexp_matches({time.text_sql}, '^\d{{9}}|[1-9]\d?:|:\d?[1-9]')"
    if clocks and _is_true_of_sample(database, is_day_sql):
        require(
            len(clocks) == 1,
            f"{source} has times of day in {' and '.join(clocks)}; choose one by setting "
            f"`columns.time` to '{name},{clocks[0]}'.",
        )
        return _join_date_and_clock(database, source, name, clocks[0], columns.time_format)
    others = {key: sql for key, sql in sql_by_column.items() if key not in (name, *clocks)}
    return _refine_date(database, source, time, others) if others else time
