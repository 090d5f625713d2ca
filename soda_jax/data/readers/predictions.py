"""Reader for another system's recommendations: JSON Lines of ranked lists, or a long table."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from soda_jax.data.readers.files import JSON_SUFFIXES, Source
from soda_jax.data.readers.sources import resolve_catalogue_source
from soda_jax.data.readers.tables import (
    build_id_sql,
    create_key_predicate,
    load_table,
    normalize_column_name,
    open_temporary_database,
)
from soda_jax.errors import SodaError, require

_EXAMPLE_LINE = '{"user": "u", "items": ["a", "b"]}'
_LINES_PER_BATCH = 4096
_SCHEMA = pa.schema({"user": pa.string(), "time": pa.string(), "items": pa.list_(pa.string())})
_COLUMN_NAMES = {
    "user": ("user", "userid"),
    "item": ("item", "itemid"),
    "rank": ("rank",),
    "score": ("score",),
    "time": ("time", "timestamp"),
}


def read_predictions(path: Path) -> pa.Table:
    """Return one row per list, in file order: its `user`, `time` or null, and `items`, as text."""
    with contextlib.ExitStack() as stack:
        source = resolve_catalogue_source(path, stack)
        read_lists = _read_json_lines if source.suffix in JSON_SUFFIXES else _read_long_table
        return read_lists(source)


def _read_json_lines(source: Source) -> pa.Table:
    with source.open_text() as file:
        records = (
            _parse_line(line, f"Line {index} of {source}")
            for index, line in enumerate(file, 1)
            if line.strip()
        )
        batches = itertools.batched(records, _LINES_PER_BATCH, strict=False)
        return pa.Table.from_batches(
            [pa.RecordBatch.from_pylist(batch, _SCHEMA) for batch in batches], _SCHEMA
        )


def _parse_line(line: str, location: str) -> dict[str, Any]:
    """Parse one line, whose ids may be JSON strings or integers."""
    try:
        record = json.loads(line)
        user, items, time = record["user"], record["items"], record.get("time")
        if isinstance(items, list) and {type(user), *map(type, items)} <= {str, int}:
            # Encoding rejects a lone surrogate here, where the line is known.
            user, *items = (str(value).encode() for value in (user, *items))
            time = None if time is None else str(time).encode()
            return {"user": user, "time": time, "items": items}
    except ValueError, KeyError, TypeError, RecursionError:
        pass
    raise SodaError(f"{location} does not have the format {_EXAMPLE_LINE}; fix or remove it.")


def _read_long_table(source: Source) -> pa.Table:
    with open_temporary_database() as database:
        names = load_table(database, source, [create_key_predicate([_COLUMN_NAMES["item"]], None)])
        sql = {
            field: build_id_sql(database, source, name)
            for field, aliases in _COLUMN_NAMES.items()
            for name in reversed(names)
            if normalize_column_name(name) in aliases
        }
        order = "rank" if "rank" in sql else "score"
        require(
            sql.keys() >= {"user", "item", order},
            f"{source} has the columns {', '.join(names[:8])}; expected user, item, and rank or "
            f"score, or else a .jsonl file of lines like {_EXAMPLE_LINE}.",
        )
        database.execute(
            f"""CREATE VIEW predictions AS SELECT rowid AS line, {sql["user"]} AS user_id,
            {sql["item"]} AS item_id, CAST({sql.get("time", "NULL")} AS VARCHAR) AS time_text,
            TRY_CAST({sql[order]} AS DOUBLE) * {1 if order == "rank" else -1} AS sort_key
            FROM raw"""
        )
        ((line,),) = database.sql(
            """SELECT min(line) + 1 FROM predictions
            WHERE user_id IS NULL OR item_id IS NULL OR coalesce(isnan(sort_key), true)"""
        ).fetchall()
        require(
            line is None,
            f"{source} lacks a user, an item or a numeric {order} in data row {line}; "
            "fix or remove that row.",
        )
        return database.sql(
            """SELECT user_id AS user, time_text AS time,
            list(item_id ORDER BY sort_key, line) AS items
            FROM predictions GROUP BY user_id, time_text ORDER BY min(line)"""
        ).to_arrow_table()
