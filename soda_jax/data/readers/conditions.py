"""Evaluation of `where`, a user's SQL condition, on a table whose columns may all be text."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb

from soda_jax.data.readers.files import Source
from soda_jax.data.readers.tables import (
    Database,
    build_number_sql,
    build_text_sql,
    find_column,
    find_non_number,
    get_column_type,
    quote_identifier,
)
from soda_jax.data.readers.time_columns import TimeColumn
from soda_jax.data.readers.times import UnparseableTimeError, infer_timestamp_format
from soda_jax.errors import SodaError, get_first_line, require

_EXAMPLE = "write one SQL condition on the log's columns, such as price > 0 AND country = 'France'"
_MAX_TYPING_COUNT = 256
_LINE_SQL = quote_identifier("data row:")  # `where` cannot name it: it matches no column.


def _iterate_nodes(node: Any) -> Iterator[dict]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iterate_nodes(child)


def _parse_condition(database: Database, where: str) -> tuple[duckdb.Expression, list[str]]:
    """Return the expression and the column names in it. Only a subquery could read other data."""
    try:
        expression = duckdb.SQLExpression(where)
        query = "SELECT json_serialize_sql(CAST(? AS VARCHAR))"
        ((tree,),) = database.execute(query, [f"SELECT ({where}\n)"]).fetchall()
    except duckdb.Error as error:
        raise SodaError(f"`where` is invalid ({get_first_line(error)}); {_EXAMPLE}.") from error
    tree = json.loads(tree)
    nodes = list(_iterate_nodes(tree))
    require(
        len(tree.get("statements", ())) == 1
        and not any(node.get("class") in ("SUBQUERY", "STAR") for node in nodes),
        f"`where` has a subquery, a * or more than one condition; {_EXAMPLE}.",
    )
    names = (node["column_names"][-1] for node in nodes if node.get("class") == "COLUMN_REF")
    return expression, list({name.lower(): name for name in names}.values())


def _build_typings(
    database: Database, source: Source, column: str, time: TimeColumn | None
) -> list[str]:
    """Return SQL for each type that the column's values can have, in order of priority."""
    log_time = time if time and time.name == column else None
    if not log_time and get_column_type(database, column) != "varchar":
        return [quote_identifier(column)]
    text_sql = build_text_sql(database, source, column)
    typings = [f"nullif(trim(CAST({quote_identifier(column)} AS VARCHAR)), '')"]
    is_numeric = find_non_number(database, column, text_sql) is None
    if log_time or not is_numeric:
        time_sql, pattern = (log_time.text_sql, log_time.format) if log_time else (text_sql, None)
        try:
            parsed = infer_timestamp_format(database, source, "raw", time_sql, pattern)
        except UnparseableTimeError:
            if log_time:
                raise
            return typings
        if parsed.is_date:  # Text is then no candidate: it would compare alphabetically.
            unit = "day" if log_time and log_time.description != column else "microsecond"
            sql = f"date_trunc('{unit}', make_timestamp({parsed.microseconds_sql}))"
            typings = [f"CAST({sql} AS TIMESTAMPTZ)"]
    if not is_numeric:
        return typings
    ((has_long_integer, has_leading_zero),) = database.sql(rf"""
        SELECT bool_or(regexp_full_match({text_sql}, '\d{{16,}}')),
               bool_or(regexp_matches({text_sql}, '^0\d')) FROM raw""").fetchall()
    number_sql = build_number_sql(text_sql, "DECIMAL(38, 9)" if has_long_integer else "DOUBLE")
    return [*typings, number_sql] if has_leading_zero else [number_sql, *typings]


def select_rows(
    database: Database,
    source: Source,
    column_names: Sequence[str],
    time: TimeColumn | None,
    where: str,
) -> None:
    """Create the table `selection`, with the `line` of every row of `raw` that meets `where`.

    A text column is a number or a timestamp if all its values are and the condition accepts that.
    """
    expression, names = _parse_condition(database, where)
    typings = []
    for name in names:
        column = str(find_column(source, column_names, (), "where", name))
        column_typings = _build_typings(database, source, column, time)
        typings.append([f"{sql} AS {quote_identifier(name)}" for sql in column_typings])
    database.execute("SET enable_external_access = false")
    errors = []
    for fields in itertools.islice(itertools.product(*typings), _MAX_TYPING_COUNT):
        rows = database.sql(f"SELECT {', '.join([*fields, f'rowid + 1 AS {_LINE_SQL}'])} FROM raw")
        try:
            require(
                rows.select(expression).types[0].id == "boolean",
                f"`where` is a value and not a condition; {_EXAMPLE}.",
            )
            rows.filter(expression).select(f"{_LINE_SQL} AS line").create("selection")
            return
        except duckdb.Error as error:
            errors.append(error)
    raise SodaError(
        f"`where` cannot be evaluated ({get_first_line(errors[0])}); {_EXAMPLE}, "
        "with TRY_CAST(name AS DOUBLE) for a column that has both numbers and text."
    ) from errors[0]
