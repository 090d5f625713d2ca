"""Reader for CSV and other delimited text, with the separator inferred from the header."""

import contextlib
import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import duckdb

from soda_jax.data.readers.dialects import NUMERIC_PATTERN, infer_headerless_columns
from soda_jax.data.readers.files import MAX_LINE_BYTES, Source, write_temporary_file
from soda_jax.errors import SodaError, get_first_line, require

logger = logging.getLogger(__name__)

Database = duckdb.DuckDBPyConnection
type KeyPredicate = Callable[[str], bool]
"""Returns whether a header cell names the item id column."""

MAX_LEADING_ROW_COUNT = 20
_SEPARATORS = ",;\t|"
_WHITESPACE_LINE_PATTERN = re.compile(r"\n[ \t]+(?=\n|\Z)")
# DuckDB's dialect detection is disabled: it prefers commas inside values to the header's
# semicolons, and skips rows that do not match the detected dialect.
_READ_CSV_SQL = """CREATE OR REPLACE TABLE raw AS FROM read_csv(
    $path, auto_detect = false, header = false, new_line = '\\n', columns = $columns,
    delim = $separator, quote = $quote, escape = $escape, max_line_size = $max_line_size,
    hive_partitioning = false)"""


class _Row(NamedTuple):
    separator: str
    cells: list[str]
    last_line: int

    @property
    def text_cell_count(self) -> int:
        return sum(not NUMERIC_PATTERN.fullmatch(cell) for cell in self.cells if cell)


def _parse_leading_rows(source: Source, separators: str) -> list[_Row]:
    """Parse the first non-empty rows once per candidate separator, sorted by line."""
    with source.open_text() as file:
        lines = list(itertools.islice(file, 5 * MAX_LEADING_ROW_COUNT))
    require(
        "\0" not in "".join(lines[:1]),
        f"{source} is neither text in UTF-8, UTF-16 with a byte order mark or Windows-1252, "
        "nor named for another format; save it again as UTF-8, or fix its extension.",
    )
    rows: list[_Row] = []
    for separator in separators:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        parsed_rows = (
            _Row(separator, [" ".join(cell.split()) for cell in cells], reader.line_num)
            for cells in reader
        )
        non_empty_rows = (
            row for row in parsed_rows if any(cell.strip(_SEPARATORS) for cell in row.cells)
        )
        with contextlib.suppress(csv.Error):  # A field above csv's size limit is not a header.
            rows += itertools.islice(non_empty_rows, MAX_LEADING_ROW_COUNT)
    return sorted(rows, key=lambda row: row.last_line)


def _select_earliest_rows(rows: list[_Row]) -> list[_Row]:
    return [row for row in rows if row.last_line == rows[0].last_line]


def _find_header(source: Source, is_key: KeyPredicate) -> _Row | None:
    for separators in (_SEPARATORS, " " if source.suffix == ".txt" else ""):
        rows = _parse_leading_rows(source, separators)
        if candidates := [row for row in rows if any(map(is_key, row.cells))]:
            first_row = max(_select_earliest_rows(candidates), key=lambda row: row.text_cell_count)
            later_rows = [row for row in candidates if row.last_line > first_row.last_line]
            # A title row such as "Product" can match a column name, but has fewer text cells.
            alternatives = [
                row
                for row in _select_earliest_rows(later_rows)
                if first_row.text_cell_count == 1 or row.separator == first_row.separator
            ]
            return max([first_row, *alternatives], key=lambda row: row.text_cell_count)
    return None


def has_header(source: Source, is_key: KeyPredicate) -> bool:
    """Return whether a leading row names the key column, or row 2 has digits and row 1 has none."""
    first_rows = _parse_leading_rows(source, ",")[:2]
    has_digits = [bool(re.search(r"\d", "".join(row.cells))) for row in first_rows]
    return has_digits == [False, True] or _find_header(source, is_key) is not None


def _infer_layout(source: Source, is_key: KeyPredicate) -> _Row:
    """Return the separator, the column names and the last line before the data."""
    if header := _find_header(source, is_key):
        return header
    rows = _parse_leading_rows(source, _SEPARATORS + " " * (source.suffix == ".txt"))
    require(rows, f"{source} is empty; export it again.")
    candidates = [row for row in rows if sum(map(bool, row.cells)) > 1] or rows
    first_row = max(_select_earliest_rows(candidates), key=lambda row: len(row.cells))
    names = infer_headerless_columns(source, first_row.cells, first_row.separator)
    if names is None:
        return first_row
    return _Row(first_row.separator, list(names), first_row.last_line - 1)


def _deduplicate_names(names: list[str]) -> list[str]:
    """Append `:position` to empty names and to duplicates, ignoring case as DuckDB does.

    `normalize_column_name` strips the suffix, so column detection is unaffected.
    """
    lowercase_names = [name.lower() for name in names]
    return [
        f"{name}:{index + 1}" if not name or name.lower() in lowercase_names[:index] else name
        for index, name in enumerate(names)
    ]


def _normalize_data_rows(source: Source, header_line: int) -> Iterator[bytes]:
    """Yield the lines after `header_line`. DuckDB rejects mixed line endings and blank lines."""
    with source.open_text() as file:
        header = list(itertools.islice(file, header_line))[-1:]
        while block := file.read(2**22) + file.readline():
            block = "\n" + block.replace("\ufeff", "")
            for line in header:  # Concatenated exports repeat the header.
                block = block.replace("\n" + line, "\n\n")
            if "\n " in block or "\n\t" in block:
                block = _WHITESPACE_LINE_PATTERN.sub("\n", block)
            yield block[1:].encode()


def _has_quote(source: Source) -> bool:
    with source.open_bytes() as file:
        return any(b'"' in block for block in iter(lambda: file.read(2**22), b""))


def _count_values(database: Database, conditions: list[str]) -> int:
    """Count the values of `raw` that meet their column's condition, in which `$x` is the value."""
    counts = (f"count_if({sql.replace('$x', f'#{i + 1}')})" for i, sql in enumerate(conditions))
    return sum(filter(None, database.sql(f"SELECT {', '.join(counts)} FROM raw").fetchall()[0]))


def _has_rows_within_values(database: Database, separator: str, column_count: int) -> bool:
    """Detect stray quotes that pair up across rows, so that each line of a value is a full row."""
    multiline_count = _count_values(database, ["contains($x, chr(10))"] * column_count)
    if not multiline_count or column_count == 1:
        return False
    text = rf"[^{separator}\n]*"
    field = f"([{separator}]{text})"
    if column_count == 2 and separator in ",;":  # Prose has a space after its punctuation.
        field = rf"([{separator}][^{separator}\n ]{text})"
    row = rf"\n+{text}{field}{{{column_count - 1}}}"
    patterns = (
        rf"{text}{field}{{{column_count - 1 - index}}}({row})*\n+{text}{field}{{{index}}}"
        for index in range(column_count)
    )
    conditions = [f"regexp_full_match($x, '{pattern}')" for pattern in patterns]
    return 2 * _count_values(database, conditions) >= multiline_count


def _unquote_values(database: Database) -> None:
    """Remove the quotes of the correctly quoted values of a table that was read without quoting."""
    database.execute("""CREATE OR REPLACE TABLE raw AS SELECT CASE
        WHEN regexp_full_match(COLUMNS(*), '"([^"]|"")*"') THEN replace(COLUMNS(*)[2:-2], '""', '"')
        ELSE COLUMNS(*) END FROM raw""")


def load_delimited(database: Database, source: Source, is_key: KeyPredicate) -> None:
    """Create the table `raw`. Every column is VARCHAR, so that the ids `007` and `7` differ."""
    separator, names, header_line = _infer_layout(source, is_key)
    errors: list[duckdb.Error] = []
    with contextlib.ExitStack() as stack:
        parameters = {
            "path": str(write_temporary_file(_normalize_data_rows(source, header_line), stack)),
            "columns": dict.fromkeys(_deduplicate_names(names), "VARCHAR"),
            "separator": separator,
            "max_line_size": MAX_LINE_BYTES + 1,
        }

        def try_load(quote: str, escape: str) -> bool:
            try:
                database.execute(_READ_CSV_SQL, parameters | {"quote": quote, "escape": escape})
            except duckdb.InvalidInputException as error:
                errors.append(error)
                return False
            return True

        # Spreadsheets escape a quote as "" and Spark escapes it as \".
        is_parsed = try_load('"', '"') or try_load('"', "\\")
        if is_parsed and not (
            _has_quote(source) and _has_rows_within_values(database, separator, len(names))
        ):
            return
        # Tab-separated text has no quoting rule. Elsewhere, an unclosed quote suggests truncation.
        unclosed_conditions = ["""regexp_full_match($x, '"[^"]*')"""] * len(names)
        if try_load("", "") and (
            is_parsed or separator == "\t" or not _count_values(database, unclosed_conditions)
        ):
            logger.info(f"{source} has stray quotes, which were read as text.")
            _unquote_values(database)
            return
    require(
        not is_parsed,
        f"{source} has stray quotes that enclose whole rows; write each quote in a value twice, "
        "and quote that value.",
    )
    line_match = re.search(r"CSV Error on Line: (\d+)", str(errors[0]))
    if not line_match:
        raise SodaError(
            f"{source} is not a readable table ({get_first_line(errors[0])}); export it again."
        ) from errors[0]
    cause = "an unescaped or unclosed quote"
    if "Expected Number of Columns" in str(errors[0]):
        cause = f"a row without the header's {len(names)} fields"
    elif "Maximum line size" in str(errors[0]):
        cause = f"an unclosed quote or a row above the limit of {MAX_LINE_BYTES:,} bytes"
    raise SodaError(
        f"{source} has {cause} near line {header_line + int(line_match[1])}; check that it is not "
        "truncated, remove non-data lines, and quote values that contain the separator or a quote."
    ) from errors[0]
