"""Timestamp format inference, and the conversion of times to microseconds."""

from collections.abc import Sequence
from typing import NamedTuple

import duckdb

from soda_jax.data.events import EPOCH_SECONDS_RANGE, TICKS_PER_SECOND
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.tables import Database, quote_literal
from soda_jax.errors import SodaError, get_first_line, require

DATE_FORMATS = (
    *(f"%d{sep}%m{sep}{year}" for sep in "/.-" for year in ("%y", "%Y")),
    *(f"%m{sep}%d{sep}{year}" for sep in "/-" for year in ("%y", "%Y")),
    *(f"{year}{sep}%m{sep}%d" for sep in "/.-" for year in ("%y", "%Y")),
    *("%Y年%m月%d日", "%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%a, %d %b %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%m %d, %Y", "%Y%m%d"),
)
_TIME_OF_DAY_FORMATS = (
    *("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S.%f"),
    *(" %H:%M:%S %z", " %H:%M:%S GMT", ", %H:%M:%S", ", %I:%M:%S %p"),
)
# `$time` stands for the SQL of the time as text.
_COMPACT_DATE_SQL = r"""CASE WHEN regexp_full_match($time, '(19|20)(\d\d){3,6}')
    THEN try_strptime(rpad($time, 14, '0'), '%Y%m%d%H%M%S') END"""
_MONTH_SQL = r"""CASE WHEN regexp_full_match($time, '\d\d?[./-](19|20)\d\d')
    THEN try_strptime($time, ['%m.%Y', '%m/%Y', '%m-%Y']) END"""
_INTEGER_SQL = r"CASE WHEN regexp_full_match($time, '-?\d+') THEN TRY_CAST($time AS BIGINT) END"
_GROUPED_INTEGER_SQL = r"""CASE WHEN regexp_full_match($time, '\d{1,3}([,.\pZ]\d{3})*')
    THEN TRY_CAST(regexp_replace($time, '\D', '', 'g') AS BIGINT) END"""
_DECIMAL_SQL = "TRY_CAST(replace($time, ',', '.') AS DECIMAL(38, 9))"
# The first branch avoids the slow cast with a zone. Without the second's pattern, 01/02/24 would
# parse as a date in the year 1.
_ISO_SQL = r"""CASE
    WHEN strlen($time) = 19 AND $time[17] = ':' AND $time[5] = '-' THEN TRY_CAST($time AS TIMESTAMP)
    WHEN regexp_matches($time, '^\d{4}[-/]')
    THEN make_timestamp(epoch_us(TRY_CAST($time AS TIMESTAMPTZ))) END"""
_TICKS_BY_UNIT = {
    "seconds": 1,
    "milliseconds": 10**3,
    "microseconds": 10**6,
    "nanoseconds": 10**9,
}
_MAX_MICROSECONDS = 2**62


class UnparseableTimeError(SodaError):
    """No format parses every value of a column."""


class TimestampFormat(NamedTuple):
    name: str
    sql: str
    """The time as a sortable value, at its full precision."""
    ticks_per_second: int | None = None
    """The resolution of a numeric `sql`; None for a timestamp."""
    is_date: bool = True
    """False for numbers that are not epoch times."""

    @property
    def microseconds_sql(self) -> str:
        if self.ticks_per_second is None:
            return f"epoch_us({self.sql})"
        if self.ticks_per_second > TICKS_PER_SECOND:
            divisor = self.ticks_per_second // TICKS_PER_SECOND
            return f"CAST(CAST({self.sql} AS HUGEINT) // {divisor} AS BIGINT)"
        return f"CAST({self.sql} * {TICKS_PER_SECOND // self.ticks_per_second} AS BIGINT)"


class _Times(NamedTuple):
    """The non-empty times of a table."""

    database: Database
    table: str
    text_sql: str

    def bind_sql(self, sql: str) -> str:
        return sql.replace("$time", f"({self.text_sql})")

    def fetch_row(self, fields_sql: str, condition_sql: str = "true") -> tuple | None:
        query = f"SELECT {fields_sql} FROM {self.table} WHERE $time IS NOT NULL AND {condition_sql}"
        rows = self.database.sql(self.bind_sql(query + " LIMIT 1")).fetchall()
        return rows[0] if rows else None

    def aggregate_rows(self, fields_sql: str) -> tuple:
        return self.fetch_row(fields_sql) or ()

    def find_unparseable_row(self, sql: str) -> tuple | None:
        """Return the 1-based index and the value of the first row for which `sql` is NULL."""
        return self.fetch_row("rowid + 1, $time", f"({sql}) IS NULL")


def _build_strptime_sql(*formats: str) -> str:
    sql = f"try_strptime($time, [{', '.join(map(quote_literal, formats))}])"
    if "%Y" not in formats[0]:
        return sql
    # Require four digits, because %Y also parses "24" as the year 24.
    return rf"CASE WHEN regexp_matches($time, '\d{{4}}') THEN {sql} END"


def _build_date_sql(date_format: str) -> str:
    return _build_strptime_sql(*(date_format + time for time in _TIME_OF_DAY_FORMATS))


def _infer_numeric_format(times: _Times, source: Source, sql: str) -> TimestampFormat:
    """Detect epoch units per row, because a merged log can mix seconds and milliseconds."""
    low, high = EPOCH_SECONDS_RANGE
    counts_sql = ", ".join(
        f"count_if({sql} >= {low * ticks} AND {sql} < {high * ticks})"
        for ticks in _TICKS_BY_UNIT.values()
    )
    # Some logs use 0 for an unknown time.
    *unit_counts, positive_count, max_magnitude = times.aggregate_rows(
        f"{counts_sql}, count_if({sql} > 0), coalesce(max(abs(CAST({sql} AS DOUBLE))), 0)"
    )
    units = {
        name: ticks
        for (name, ticks), count in zip(_TICKS_BY_UNIT.items(), unit_counts, strict=True)
        if count
    }
    if not units or sum(unit_counts) < positive_count:
        for ticks in _TICKS_BY_UNIT.values():  # Seconds, unless that overflows.
            if max_magnitude * TICKS_PER_SECOND / ticks < _MAX_MICROSECONDS:
                return TimestampFormat("numbers", times.bind_sql(sql), ticks, is_date=False)
        raise UnparseableTimeError(
            f"{source} has the time {max_magnitude:g}, which is out of range; fix it."
        )
    *coarser_ticks, finest_ticks = units.values()
    if coarser_ticks:
        factors_sql = " ".join(
            f"WHEN {sql} < {high * ticks} THEN {finest_ticks // ticks}" for ticks in coarser_ticks
        )
        sql = f"(CAST({sql} AS DECIMAL(38, 9)) * CASE {factors_sql} ELSE 1 END)"
    return TimestampFormat(f"epoch {' and '.join(units)}", times.bind_sql(sql), finest_ticks)


def _reject_ambiguous_separators(times: _Times, source: Source) -> None:
    """Reject values such as 1.200 and 999, whose order depends on the separator's meaning."""
    if times.find_unparseable_row(_DECIMAL_SQL):
        return
    has_separator_sql = r"regexp_matches($time, '\D')"
    example, all_have_separator = times.aggregate_rows(
        f"min($time) FILTER ({has_separator_sql}), bool_and({has_separator_sql})"
    )
    require(
        all_have_separator,
        f"{source} has times such as {example!r}, which may have a decimal separator or a "
        "thousands separator; export them as integers without separators.",
    )


def _drop_unlikely_year_first_formats(
    times: _Times, sql_by_format: dict[str, str]
) -> dict[str, str]:
    """Keep a `%y`-first parse of dates such as 21/03/24 only if it has the shortest time span."""
    year_first_names = [name for name in sql_by_format if name.startswith("%y")]
    if not year_first_names or len(sql_by_format) == 1:
        return sql_by_format
    spans_sql = ", ".join(
        f"max(epoch({sql})) - min(epoch({sql}))" for sql in sql_by_format.values()
    )
    spans = dict(zip(sql_by_format, times.aggregate_rows(spans_sql), strict=True))
    shortest_name = min(spans, key=lambda name: (spans[name], name in year_first_names))
    return {
        name: sql
        for name, sql in sql_by_format.items()
        if name == shortest_name or name not in year_first_names
    }


def _build_candidate_formats(time_format: str | None) -> dict[str, str]:
    """Map format names to their SQL, in order of priority."""
    if time_format in DATE_FORMATS:
        return {time_format: _build_date_sql(time_format)}
    if time_format:
        return {time_format: _build_strptime_sql(time_format)}
    return {
        "compact dates": _COMPACT_DATE_SQL,
        "months": _MONTH_SQL,
        "integers": _INTEGER_SQL,
        "grouped integers": _GROUPED_INTEGER_SQL,
        "decimals": _DECIMAL_SQL,
        "ISO 8601": _ISO_SQL,
    } | {date: _build_date_sql(date) for date in DATE_FORMATS}


def infer_timestamp_format(
    database: Database, source: Source, table: str, text_sql: str, time_format: str | None
) -> TimestampFormat:
    """Return the format that parses `text_sql` in every row; raise if none does or two disagree."""
    times = _Times(database, table, text_sql)
    matching_formats: dict[str, str] = {}
    unparseable_rows = []
    for name, sql in _build_candidate_formats(time_format).items():
        try:
            unparseable_row = times.find_unparseable_row(sql)
        except duckdb.Error as error:
            raise SodaError(
                f"`columns.time_format` {name!r} is invalid ({get_first_line(error)}); "
                "use strptime directives such as %d, %m and %Y."
            ) from error
        if unparseable_row:
            unparseable_rows.append(unparseable_row)
        elif sql in (_INTEGER_SQL, _GROUPED_INTEGER_SQL, _DECIMAL_SQL):
            if sql == _GROUPED_INTEGER_SQL:
                _reject_ambiguous_separators(times, source)
            # Every row matches, so later queries need not repeat the pattern.
            sql = "TRY_CAST($time AS BIGINT)" if sql == _INTEGER_SQL else sql
            return _infer_numeric_format(times, source, sql)
        elif sql in (_COMPACT_DATE_SQL, _MONTH_SQL, _ISO_SQL):
            return TimestampFormat(name, times.bind_sql(sql))
        else:
            matching_formats[name] = sql
    if not matching_formats:
        row, value = max(unparseable_rows)
        raise UnparseableTimeError(
            f"{source} has the unparseable time {value!r} in data row {row}; "
            "fix it or set `columns.time_format`."
        )
    (name, sql), *alternatives = _drop_unlikely_year_first_formats(times, matching_formats).items()
    for other_name, other_sql in alternatives:
        if conflict := times.fetch_row("$time", f"{sql} != {other_sql}"):
            raise SodaError(
                f"{source} has times such as {conflict[0]!r} that match both {name} and "
                f"{other_name}; choose one with `columns.time_format`."
            )
    return TimestampFormat(name, times.bind_sql(sql))


def parse_split_dates(
    database: Database, time_format: TimestampFormat, split_dates: Sequence[str]
) -> tuple[int, int]:
    """Return the starts of the validation and the test period, in microseconds."""
    require(
        len(split_dates) == 2,
        f"`split_dates` has {len(split_dates)} value(s); provide two: "
        "the starts of the validation and test periods.",
    )
    date_format = TimestampFormat("ISO 8601", _ISO_SQL)
    remedy = "use an ISO 8601 date such as 2024-01-31"
    if not time_format.is_date:
        date_format = time_format._replace(sql=_DECIMAL_SQL)
        remedy = "the log's times are numeric and not epoch times, so use two numeric values"
    starts = []
    for date in map(str, split_dates):
        sql = date_format.microseconds_sql.replace(
            "$time", f"({quote_literal(date.strip())}::TEXT)"
        )
        ((start,),) = database.sql(f"SELECT TRY({sql})").fetchall()
        require(start is not None, f"`split_dates` has the invalid value {date!r}; {remedy}.")
        starts.append(start)
    require(
        starts[0] < starts[1],
        f"`split_dates` is not increasing ({split_dates[0]}, {split_dates[1]}); "
        "put the earlier date first.",
    )
    return starts[0], starts[1]
