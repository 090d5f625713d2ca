"""Loading of sources into DuckDB, and column detection by name."""

import contextlib
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence

import duckdb
import pyarrow as pa
import pyarrow.feather

from soda_jax.data.readers.delimited import Database, KeyPredicate, load_delimited
from soda_jax.data.readers.dialects import read_movielens
from soda_jax.data.readers.files import (
    ARROW_SUFFIXES,
    JSON_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Source,
    open_file,
)
from soda_jax.data.readers.sources import extract_member
from soda_jax.data.readers.workbooks import convert_workbook
from soda_jax.errors import SodaError, get_first_line, require, suggest_name

type NameTiers = Sequence[Sequence[str]]
"""Normalized names of a column, by priority: a tier applies only if no earlier tier matches."""

ROUNDED_NUMBER_PATTERN = r"\d[.,]\d+[Ee]\+\d\d"
"""A long integer that lost digits when a spreadsheet or a float stored it."""
NESTED_TYPES = "list", "array", "struct", "map"
# The names given to an empty header cell and to an unnamed pandas index.
_UNNAMED_COLUMN_PATTERN = re.compile(r"(Unnamed)?: ?\d+|__index_level_\d+__")
_BASE_MEMORY_LIMIT_MEGABYTES = 2500
FLOAT_ID_PATTERN = r"^(0|-?[1-9]\d*)\.0+$"
# Accepting these as ids would merge all guests into one user.
_NULL_PATTERN = r"(?i:|null|\(null\)|none|undefined|#?n/a|<na>)|NaN|nan|NA|NaT|\\N"
# The first branch of `clean_text` is a fast path for values that have no padding, and whose last
# digit, length or first character rules out `_NULL_PATTERN`.
_MACROS_SQL = rf"""
    CREATE MACRO clean_text(x) AS CASE
        WHEN x >= '!' AND x < '~' AND (
            ascii(x[-1]) BETWEEN 48 AND 57 OR ascii(x[-1]) BETWEEN 33 AND 126
            AND (strlen(x) > 9 OR NOT contains('#(<NnUu\', chr(ascii(x)))))
        THEN x WHEN NOT regexp_full_match(trim(x), '{_NULL_PATTERN}') THEN trim(x) END;
    CREATE MACRO clean_id(x) AS CASE
        WHEN contains(x, '.0') THEN regexp_replace(clean_text(x), '{FLOAT_ID_PATTERN}', '\1')
        ELSE clean_text(x) END"""


def normalize_column_name(column: str) -> str:
    """Lowercase `column`, and remove punctuation, spaces and any suffix after a colon.

    >>> normalize_column_name("User ID"), normalize_column_name("user_id:token")
    ('userid', 'userid')
    """
    return re.sub(r"[\W_]", "", column.split(":")[0]).lower()


def quote_identifier(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def get_column_type(database: Database, column: str) -> str:
    return database.table("raw").select(quote_identifier(column)).types[0].id


def build_text_sql(
    database: Database, source: Source, column: str, macro: str = "clean_text"
) -> str:
    """Return SQL that casts a column of `raw` to trimmed text, with NULL for a missing value."""
    type_id = get_column_type(database, column)
    require(
        type_id not in NESTED_TYPES,
        f"{source} has lists or objects in the column {column}; export it with one value per row.",
    )
    sql = f"CAST({quote_identifier(column)} AS VARCHAR)"
    if type_id in ("float", "double"):
        return rf"nullif(regexp_replace({sql}, '\.0$|^-?nan$', ''), '')"
    return f"{macro}({sql})"


def build_id_sql(database: Database, source: Source, column: str) -> str:
    """Like `build_text_sql`, but 31.0 is 31: pandas casts ids to float if one is missing."""
    return build_text_sql(database, source, column, macro="clean_id")


def build_number_sql(text_sql: str, type_name: str = "DOUBLE") -> str:
    """Return SQL that parses a number. A comma before exactly three digits is ambiguous."""
    return rf"""coalesce(TRY_CAST({text_sql} AS {type_name}), TRY_CAST(
        regexp_replace({text_sql}, '^(-?\d+),(\d\d?|\d{{4,}})$', '\1.\2') AS {type_name}))"""


def build_distinct_sql(column: str, text_sql: str) -> str:
    """Return a subquery with the distinct `value`s of `text_sql`, which reads only `column`."""
    rows_sql = f"SELECT DISTINCT {quote_identifier(column)} FROM raw"
    return f"(SELECT DISTINCT {text_sql} AS value FROM ({rows_sql}))"


def find_non_number(database: Database, column: str, text_sql: str) -> str | None:
    """Return a value of the column that is neither missing nor a number."""
    return database.sql(f"""
        SELECT min(value) FROM {build_distinct_sql(column, text_sql)}
        WHERE {build_number_sql("value")} IS NULL""").fetchall()[0][0]


def find_column(
    source: Source,
    column_names: Sequence[str],
    name_tiers: NameTiers,
    parameter: str,
    requested_name: str | None,
) -> str | None:
    """Return the column that matches `requested_name` if given, else `name_tiers`, else None.

    `parameter` is the origin of `requested_name`, for error messages.
    """
    if requested_name is not None:
        if requested_name in column_names:
            return requested_name
        normalized_name = normalize_column_name(requested_name)
        matches = [name for name in column_names if normalize_column_name(name) == normalized_name]
        require(
            len(matches) == 1,
            f"{source} has no column {requested_name!r} for `{parameter}`. "
            f"{suggest_name(requested_name, column_names)}",
        )
        return matches[0]
    for tier in name_tiers:
        if matches := [name for name in column_names if normalize_column_name(name) in tier]:
            require(
                len(matches) == 1,
                f"{source} has the columns {' and '.join(matches)}; choose one with `{parameter}`.",
            )
            return matches[0]
    return None


@contextlib.contextmanager
def open_temporary_database() -> Iterator[Database]:
    """Open an in-memory database that spills to a temporary directory above a few gigabytes."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        config = {
            "memory_limit": f"{_BASE_MEMORY_LIMIT_MEGABYTES + 100 * (os.cpu_count() or 1)}MB",
            "temp_directory": temporary_directory,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as database:  # type: ignore[arg-type]
            database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            database.execute(_MACROS_SQL)
            yield database


def create_key_predicate(name_tiers: NameTiers, requested_name: str | None) -> KeyPredicate:
    names = {normalize_column_name(requested_name or ""), *itertools.chain(*name_tiers)} - {""}
    return lambda cell: normalize_column_name(cell) in names


def load_table(database: Database, source: Source, key_tests: Sequence[KeyPredicate]) -> list[str]:
    """Create the table `raw`, with `rowid` in file order, and return its named columns.

    The header is found by the first of `key_tests`, and a workbook's sheet by all of them.
    """
    try:
        (_load_parts if source.parts else _load_file)(database, source, key_tests)
    except (duckdb.Error, pa.ArrowException) as error:
        raise SodaError(
            f"{source} is not a readable table ({get_first_line(error)}); check that it is not "
            "truncated, and export it again."
        ) from error
    if "rowid" in map(str.lower, database.table("raw").columns):  # It shadows the pseudocolumn.
        database.execute('ALTER TABLE raw RENAME rowid TO "rowid:0"')
    column_names = database.table("raw").columns
    return [name for name in column_names if not _UNNAMED_COLUMN_PATTERN.fullmatch(name)]


def _load_file(database: Database, source: Source, key_tests: Sequence[KeyPredicate]) -> None:
    # DuckDB treats a path as a glob pattern, so wildcards are escaped.
    path = re.sub(r"[*?\[]", r"[\g<0>]", str(source.path.absolute())) if source.suffix else ""
    table = source.content if isinstance(source.content, pa.Table) else read_movielens(source)
    if source.suffix in ARROW_SUFFIXES:
        table = pyarrow.feather.read_table(source.content)
    if table is not None:
        require(table.num_columns, f"{source} has no columns; export it again.")
        database.from_arrow(table).create("raw")
    elif source.suffix == ".parquet":
        database.read_parquet(path, hive_partitioning=False).create("raw")
    elif source.suffix in JSON_SUFFIXES:
        _load_json(database, path)
    elif source.suffix in WORKBOOK_SUFFIXES:
        with contextlib.ExitStack() as stack:
            load_delimited(database, convert_workbook(source, key_tests, stack), key_tests[0])
    else:
        load_delimited(database, source, key_tests[0])


def _load_parts(database: Database, source: Source, key_tests: Sequence[KeyPredicate]) -> None:
    """Append the parts in order. A column whose type differs between parts becomes text."""
    for index, (path, partition) in enumerate(source.parts):
        with contextlib.ExitStack() as stack:
            part = open_file(path, stack)
            load_table(database, extract_member(part, stack) or part, key_tests)
        for name, value in partition.items():
            value_sql = "NULL" if value == "__HIVE_DEFAULT_PARTITION__" else quote_literal(value)
            column_sql = f"{quote_identifier(name)} VARCHAR DEFAULT {value_sql}"
            database.execute(f"ALTER TABLE raw ADD IF NOT EXISTS {column_sql}")
        if not index:
            database.execute("ALTER TABLE raw RENAME TO parts")
            continue
        types, part_types = (
            dict(zip(table.columns, map(str, table.types), strict=True))
            for table in map(database.table, ("parts", "raw"))
        )
        different_names = sorted(types.keys() ^ part_types.keys())
        require(  # JSON omits a field that no record of a part has.
            not different_names or part.suffix in JSON_SUFFIXES,
            f"{source.parts[0][0]} and {path} differ in the columns {', '.join(different_names)}; "
            "provide one file, or a glob that matches only parts of one table.",
        )
        for name, type_name in part_types.items():
            if name not in types:
                database.execute(f"ALTER TABLE parts ADD {quote_identifier(name)} {type_name}")
            elif types[name] not in (type_name, "VARCHAR"):
                database.execute(f"ALTER TABLE parts ALTER {quote_identifier(name)} TYPE VARCHAR")
        database.execute("INSERT INTO parts BY NAME FROM raw; DROP TABLE raw")
    database.execute("ALTER TABLE parts RENAME TO raw")


def _load_json(database: Database, path: str) -> None:
    read_sql = "FROM read_json($path, hive_partitioning = false, {})"
    schema = database.execute("DESCRIBE " + read_sql.format("sample_size = -1"), {"path": path})
    # Strings stay VARCHAR: DuckDB would guess the field order of a date and lowercase a UUID.
    columns = {
        name: type_name if type_name == "DOUBLE" or type_name.endswith(("]", ")")) else "VARCHAR"
        for name, type_name, *_ in schema.fetchall()
    }
    database.execute(
        "CREATE TABLE raw AS " + read_sql.format("columns = $columns"),
        {"path": path, "columns": columns},
    )
