"""Loading of an interaction log, and detection of the role of each of its columns."""

import logging
import re
from typing import NamedTuple

import pyarrow as pa

from soda_jax.data.columns import NO_COLUMN, Columns
from soda_jax.data.events import RATING, TYPE
from soda_jax.data.readers.delimited import has_header
from soda_jax.data.readers.dialects import read_keyed_json, read_sequence_lines
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.tables import (
    NESTED_TYPES,
    Database,
    build_distinct_sql,
    build_text_sql,
    create_key_predicate,
    find_column,
    find_non_number,
    get_column_type,
    load_table,
    normalize_column_name,
)
from soda_jax.data.readers.time_columns import TimeColumn, find_time_column
from soda_jax.errors import SodaError, require

logger = logging.getLogger(__name__)

QUANTITY = "quantity"
ITEM_COLUMN_NAMES = (
    ("itemid", "productid", "movieid", "parentasin", "sku"),
    ("asin", "item", "product", "movie", "iid"),
    ("stockcode", "articleid", "trackid", "songid", "bookid", "isbn", "businessid", "videoid"),
)
_USER_COLUMN_NAMES = (
    ("userid", "customerid", "reviewerid", "visitorid"),
    ("user", "customer", "uid"),
    ("sessionid", "session"),
)
# For each optional role: its field of `Columns`, and its column names by priority.
_OPTIONAL_ROLES = {
    TYPE: (
        "event",
        "eventtype event eventname action actiontype behavior behaviortype behaviour "
        "interactiontype interaction transactiontype orderstatus type status",
    ),
    RATING: ("rating", "rating overall stars starrating userrating bookrating reviewscore"),
    QUANTITY: ("quantity", "quantity qty orderquantity quantityordered"),
}
_MAX_EVENT_TYPE_COUNT = 256
_ITEM_TEXT_NAME_PATTERN = re.compile(r"(item|product)?description|(item|product|track)(name|title)")
_ITEM_LIST_NAME_PATTERN = re.compile(r"item(id)?(list|seq|sequence)")
# A user, an item, a rating and an epoch time.
_RATING_LINE_PATTERN = re.compile(r"([^\s,;]+[\s,;]+){2}[0-5](\.\d+)?[\s,;]+\d{9,13}\s*")


class LogSchema(NamedTuple):
    column_names: list[str]
    roles: dict[str, str]
    """The columns of `user` and `item`, and of `TYPE`, `RATING` and `QUANTITY` if present."""
    time: TimeColumn | None = None
    item_fields: tuple[str, ...] = ()
    """The columns that describe the item, in place of a catalogue."""


def load_log(
    database: Database, source: Source, columns: Columns, has_catalogue: bool
) -> LogSchema:
    """Create the table `raw`, and return the roles of its columns."""
    histories = read_keyed_json(source, list)
    if source.suffix in (".txt", ".seq") and not _is_table(source, columns):
        histories = read_sequence_lines(source)
    if histories is None:
        key_tests = [
            create_key_predicate(ITEM_COLUMN_NAMES, columns.item),
            create_key_predicate(_USER_COLUMN_NAMES, columns.user),
        ]
        names = load_table(database, source, key_tests)
        roles = {
            "user": _find_id_column(source, names, _USER_COLUMN_NAMES, "user", columns.user),
            "item": _find_id_column(source, names, ITEM_COLUMN_NAMES, "item", columns.item),
        }
    else:
        require(
            columns.user is columns.time is columns.time_format is None,
            f"{source} has one item list per user and no columns; "
            "omit `columns.user`, `columns.time` and `columns.time_format`.",
        )
        _load_histories(database, source, histories)
        names, roles = ["user", "item"], {"user": "user", "item": "item"}
    for name in names:
        require(
            not _ITEM_LIST_NAME_PATTERN.fullmatch(normalize_column_name(name)),
            f"{source} has earlier events as lists in the column {name}; export one event per row, "
            "without that column.",
        )
    for role in _OPTIONAL_ROLES:
        unused_names = [name for name in names if name not in roles.values()]
        if column := _find_optional_column(database, source, unused_names, role, columns):
            roles[role] = column
    item_fields = () if has_catalogue else _find_item_fields(source, names, columns)
    unused_names = [name for name in names if name not in (*roles.values(), *item_fields)]
    time = find_time_column(database, source, names if columns.time else unused_names, columns)
    return LogSchema(names, roles, time, item_fields)


def _is_table(source: Source, columns: Columns) -> bool:
    is_key = create_key_predicate(ITEM_COLUMN_NAMES, columns.item)
    with source.open_text() as file:
        line = file.readline()
    return bool("::" in line or _RATING_LINE_PATTERN.fullmatch(line) or has_header(source, is_key))


def _load_histories(database: Database, source: Source, histories: dict[str, list]) -> None:
    is_column_oriented = all(
        any(map(create_key_predicate(names, None), histories))
        for names in (_USER_COLUMN_NAMES, ITEM_COLUMN_NAMES)
    )
    require(
        not is_column_oriented,
        f"{source} has one list per column; export it with one object per row.",
    )
    items = [item for history in histories.values() for item in history]
    require(
        all(type(item) in (str, int) for item in items),
        f"{source} has histories with values that are not item ids; "
        "use a list of strings or integers for every user.",
    )
    users = [user for user, history in histories.items() for _ in history]
    table = pa.table(
        {"user": pa.array(users, pa.string()), "item": pa.array(map(str, items), pa.string())}
    )
    database.from_arrow(table).create("raw")
    if empty_count := sum(not history for history in histories.values()):
        logger.info(f"Skipped {empty_count:,} user(s) with no items.")


def _find_id_column(
    source: Source, names: list[str], tiers: tuple, role: str, requested_name: str | None
) -> str:
    if column := find_column(source, names, tiers, f"columns.{role}", requested_name):
        return column
    raise SodaError(
        f"{source} has no {role} column among {', '.join(names)}; specify it with `columns.{role}`."
    )


def _find_optional_column(
    database: Database, source: Source, names: list[str], role: str, columns: Columns
) -> str | None:
    """Return the role's column. A detected one whose values do not fit the role is ignored."""
    field, known_names = _OPTIONAL_ROLES[role]
    requested_name, tiers = getattr(columns, field), [[name] for name in known_names.split()]
    if requested_name == NO_COLUMN:
        return None
    column = find_column(source, names, tiers, f"columns.{field}", requested_name)
    if column is None or (not requested_name and get_column_type(database, column) in NESTED_TYPES):
        return None
    text_sql = build_text_sql(database, source, column)
    if role == TYPE:
        type_count = len(database.sql(f"FROM {build_distinct_sql(column, text_sql)}"))
        if type_count <= _MAX_EVENT_TYPE_COUNT:
            return column
        cause = f"has more than {_MAX_EVENT_TYPE_COUNT} distinct values"
    elif value := find_non_number(database, column, text_sql):
        cause = f"has the value {value[:40]!r}, which is not a number"
    else:
        return column
    require(
        requested_name is None,
        f"The column {column} of {source} {cause}; fix it, or change `columns.{field}`.",
    )
    logger.warning(f"Ignored the {field} column {column}, which {cause}.")
    return None


def _find_item_fields(source: Source, names: list[str], columns: Columns) -> tuple[str, ...]:
    """Return the requested columns only: a log's title or text is often that of a review."""
    requested_names = {
        "title": [columns.title] if columns.title else [],
        "text": columns.text or (),
        "attributes": columns.attributes or (),
    }
    fields = [
        str(find_column(source, names, (), f"columns.{field}", name))
        for field, field_names in requested_names.items()
        for name in field_names
        if name != NO_COLUMN
    ]
    hints = [
        name for name in names if _ITEM_TEXT_NAME_PATTERN.fullmatch(normalize_column_name(name))
    ]
    if hints and not columns.title and not columns.text:
        logger.info(f"Items have no text. If {hints[0]} describes them, set `columns.title` to it.")
    return tuple(dict.fromkeys(fields))
