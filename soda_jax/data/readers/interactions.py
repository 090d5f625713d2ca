"""Reader for interaction logs."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from soda_jax.data.columns import Columns
from soda_jax.data.events import RATING, TIME, TYPE, EventColumns
from soda_jax.data.readers.conditions import select_rows
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.log_schema import QUANTITY, LogSchema, load_log
from soda_jax.data.readers.tables import (
    ROUNDED_NUMBER_PATTERN,
    Database,
    build_id_sql,
    build_number_sql,
    build_text_sql,
    open_temporary_database,
    quote_identifier,
)
from soda_jax.data.readers.times import (
    DATE_FORMATS,
    TimestampFormat,
    infer_timestamp_format,
    parse_split_dates,
)
from soda_jax.data.strings import Strings
from soda_jax.errors import require

logger = logging.getLogger(__name__)

ITEM_TABLE_KEY = "item_id:key"


class Interactions(NamedTuple):
    """Events sorted by user, time and row. Ids are sorted, so row order does not affect them."""

    user_ids: Strings
    item_ids: Strings
    users: Int[np.ndarray, " event"]
    items: Int[np.ndarray, " event"]
    columns: EventColumns
    """Those of `TIME`, `TYPE`, `RATING` and `QUANTITY` that the log has."""
    event_types: list[str]
    column_names: Mapping[str, str]
    """The log's name for `user`, `item`, `TYPE`, `RATING` and `QUANTITY`."""
    boundaries: tuple[int, int] | None
    """`split_dates` in microseconds."""
    item_table: pa.Table | None
    """`ITEM_TABLE_KEY` and the requested item fields, with one row per item."""
    date_format: str | None = None
    """The one of `DATE_FORMATS` that the times have, if any."""

    def select_events(self, mask: Bool[np.ndarray, " event"]) -> Interactions:
        columns = {name: column[mask] for name, column in self.columns.items()}
        return self._replace(users=self.users[mask], items=self.items[mask], columns=columns)


def read_interactions(
    source: Source,
    columns: Columns,
    split_dates: Sequence[str] | None,
    where: str | None,
    has_catalogue: bool,
) -> Interactions:
    with open_temporary_database() as database:
        schema = load_log(database, source, columns, has_catalogue)
        time_parameters = {"columns.time_format": columns.time_format, "split_dates": split_dates}
        for parameter, value in time_parameters.items():
            require(
                schema.time or not value,
                f"{source} has no time column, which `{parameter}` requires; omit `{parameter}`.",
            )
        if where:
            select_rows(database, source, schema.column_names, schema.time, where)
        _create_log_table(database, source, schema)
        row_count, skip_messages = _select_events(database, source, schema, where)
        user, item = schema.roles["user"], schema.roles["item"]
        description = f"users from {user}, items from {item}, in file order"
        time_format = boundaries = None
        if schema.time:
            time_format = infer_timestamp_format(
                database, source, "log", "time", schema.time.format
            )
            _check_last_timestamp(database, source)
            description = description.replace(
                "in file order", f"times from {schema.time.description} as {time_format.name}"
            )
            if split_dates:
                boundaries = parse_split_dates(database, time_format, split_dates)
        log = _fetch_sorted_events(database, source, schema, time_format)
    logger.info(f"Read {row_count:,} interactions from {source}: {description}.")
    for message in skip_messages:
        logger.info(message)
    date_format = time_format.name if time_format and time_format.name in DATE_FORMATS else None
    return log._replace(boundaries=boundaries, date_format=date_format)


def _create_log_table(database: Database, source: Source, schema: LogSchema) -> None:
    """Replace `raw` with `log`, which has the same rows and the used columns under fixed names."""
    fields = {"time": schema.time.text_sql if schema.time else "CAST(NULL AS VARCHAR)"}
    for role, column in schema.roles.items():
        if role in (RATING, QUANTITY):
            fields[role] = build_number_sql(build_text_sql(database, source, column), "FLOAT")
        else:
            fields[role] = build_id_sql(database, source, column)
    for index, column in enumerate(schema.item_fields):
        fields[f"field_{index}"] = quote_identifier(column)
    fields_sql = ", ".join(f"{sql} AS {quote_identifier(name)}" for name, sql in fields.items())
    database.execute(f"CREATE TABLE log AS SELECT {fields_sql} FROM raw; DROP TABLE raw")


def _select_events(
    database: Database, source: Source, schema: LogSchema, where: str | None
) -> tuple[int, list[str]]:
    """Create and validate the view `events`; return its row count and what it omits."""
    database.execute(f"""
        CREATE VIEW selected_rows AS FROM (SELECT CAST(rowid + 1 AS UINTEGER) AS line, * FROM log)
        {"SEMI JOIN selection USING (line)" if where else ""};
        CREATE VIEW events AS FROM selected_rows WHERE "user" IS NOT NULL""")
    ((selected_count, non_empty_count, row_count),) = database.sql("""
        SELECT count(*), count(coalesce("user", item, time)), count("user")
        FROM selected_rows""").fetchall()
    rejected_count, user = len(database.table("log")) - selected_count, schema.roles["user"]
    require(selected_count or not rejected_count, f"No row of {source} meets `where`; change it.")
    require(non_empty_count, f"{source} has no interactions; export it again.")
    require(row_count, f"{source} has no value in {user}; choose another with `columns.user`.")
    required_columns = {"item": schema.roles["item"], "time": schema.time and schema.time.name}
    for field, column in required_columns.items():
        ((null_count, first_line),) = database.sql(
            f"SELECT count(*), min(line) FROM events WHERE {field} IS NULL"
        ).fetchall()
        require(
            not column or not null_count,
            f"{source} has {null_count:,} row(s) with no {column}, first in data row {first_line}; "
            "fill them in, or exclude them with `where`.",
        )
    # Nanoseconds stored as a float also have an exponent ("e+"), but enough precision.
    for (time,) in database.sql(f"""
        SELECT time FROM events
        WHERE contains(time, 'E+') AND regexp_full_match(time, '{ROUNDED_NUMBER_PATTERN}')
        LIMIT 1""").fetchall():
        _reject_rounded_values(source, str(required_columns["time"]), Strings([time]))
    counts = {
        "row(s) that do not meet `where`": rejected_count,
        "empty row(s)": selected_count - non_empty_count,
        f"row(s) without a user in {user}": non_empty_count - row_count,
    }
    return row_count, [f"Skipped {count:,} {rows}." for rows, count in counts.items() if count]


def _reject_rounded_values(source: Source, column: str, values: Strings) -> None:
    rounded = values.arrow.filter(
        pc.match_substring_regex(values.arrow, f"^{ROUNDED_NUMBER_PATTERN}$")
    )
    require(
        not len(rounded),
        f"{source} has the {column} {rounded[0] if len(rounded) else ''}, which was rounded to "
        "scientific notation; export it again with that column as text.",
    )


def _check_last_timestamp(database: Database, source: Source) -> None:
    """Detect a file truncated within its last timestamp, which still has the right field count."""
    if not source.is_text:
        return
    with source.open_bytes() as file:
        file.seek(-1, 2)
        if not file.read().isdigit():
            return
    ((last_time, min_length, max_length),) = database.sql("""
        SELECT (SELECT arg_max(time, rowid) FROM log), min(strlen(time)), max(strlen(time))
        FROM log WHERE rowid < (SELECT max(rowid) FROM log)""").fetchall()
    is_short = min_length and last_time and len(last_time) < min_length == max_length >= 9
    require(
        not is_short or "/" in last_time or "." in last_time,
        f"{source} is truncated: it ends within the timestamp {last_time!r}; export it again.",
    )


def _create_id_table(database: Database, field: str) -> Strings:
    """Create the table `<field>s`, which maps values to indices, and return the sorted values."""
    database.execute(f"""
        CREATE TABLE {field}s AS
        SELECT id, CAST(row_number() OVER (ORDER BY id) - 1 AS INTEGER) AS id_index
        FROM (SELECT DISTINCT "{field}" AS id FROM events) WHERE id IS NOT NULL""")
    return Strings(pa.table(database.sql(f"SELECT id FROM {field}s ORDER BY id_index"))[0])


def _fetch_item_table(database: Database, schema: LogSchema, time_sql: str) -> pa.Table:
    """Take each item's earliest non-empty values. Ties go by value, which no row order changes."""
    fields_sql = ", ".join(
        f"""first(field_{index} ORDER BY {time_sql}, field_{index})
            FILTER (clean_text(CAST(field_{index} AS VARCHAR)) IS NOT NULL)"""
        for index in range(len(schema.item_fields))
    )
    rows = database.sql(f"SELECT item, {fields_sql} FROM events GROUP BY item ORDER BY item")
    return pa.table(pa.table(rows).columns, [ITEM_TABLE_KEY, *schema.item_fields])


def _fetch_sorted_events(
    database: Database, source: Source, schema: LogSchema, time_format: TimestampFormat | None
) -> Interactions:
    ids = {role: _create_id_table(database, role) for role in ("user", "item")}
    for role, values in ids.items():
        _reject_rounded_values(source, schema.roles[role], values)
    fields = {"user": "users.id_index", "item": "items.id_index"}
    fields |= {
        name: f"coalesce({name}, 'nan')" for name in (RATING, QUANTITY) if name in schema.roles
    }
    tables_sql = 'events JOIN users ON "user" = users.id JOIN items ON item = items.id'
    event_types, order_sql, time_sql = [], "line", "line"
    if TYPE in schema.roles:
        event_types = list(_create_id_table(database, TYPE))
        fields[TYPE] = "coalesce(types.id_index, -1)"
        tables_sql += " LEFT JOIN types ON type = types.id"
    if time_format:
        fields[TIME] = time_sql = time_format.microseconds_sql
        # A number may be more precise than microseconds.
        order_sql = f"{time_format.sql if time_format.ticks_per_second else 'sorted_time'}, line"
    fields_sql = ", ".join(f"{sql} AS sorted_{name}" for name, sql in fields.items())
    rows = database.sql(f"SELECT {fields_sql} FROM {tables_sql} ORDER BY sorted_user, {order_sql}")
    arrays = dict(zip(fields, map(np.asarray, rows.fetchnumpy().values()), strict=True))
    users, items = arrays.pop("user"), arrays.pop("item")
    item_table = _fetch_item_table(database, schema, time_sql) if schema.item_fields else None
    return Interactions(
        ids["user"], ids["item"], users, items, arrays, event_types, schema.roles, None, item_table
    )
