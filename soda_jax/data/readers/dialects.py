"""Readers for the formats of public datasets that are not tables with a header."""

import ast
import itertools
import json
import re
from collections import Counter
from collections.abc import Container
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from soda_jax.data.readers.files import Source
from soda_jax.errors import SodaError, get_first_line, require

NUMERIC_PATTERN = re.compile(r"\d+(\.\d+)?")
_ASIN_PATTERN = re.compile(r"\{'asin': '(\w+)'")
_NON_ITEM_PATTERNS = {
    "ratings": re.compile(r"[0-5](\.\d+)?"),
    "times": re.compile(r"\d{9,13}|\d{4}-\d\d-\d\d\S*"),
}
_RATING_COLUMNS = "user_id", "item_id", "rating", "timestamp"
_MOVIE_COLUMNS = "item_id", "title", "genres"
# The indicator columns of MovieLens 100K, after the first one, "unknown".
_GENRES = (
    "Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"duplicate key {key!r}")
        result[key] = value
    return result


def read_keyed_json(source: Source, value_type: type) -> dict[str, Any] | None:
    """Read a JSON object that maps ids to `value_type`, as in LETTER; None for other formats."""
    if source.suffix != ".json":
        return None
    try:
        with source.open_text() as file:
            first, second = (next(filter(str.strip, file), "") for _ in range(2))
            is_json_lines = first.rstrip().endswith("}") and second.lstrip().startswith("{")
            if is_json_lines or first.lstrip().startswith(("[", "{'")):
                return None
            text = first + second + file.read()
            document = json.loads(text, object_pairs_hook=_build_unique_dict)
    except (ValueError, RecursionError) as error:
        raise SodaError(
            f"{source} is not readable JSON ({get_first_line(error)}); export it again."
        ) from error
    is_keyed = isinstance(document, dict) and all(
        isinstance(value, value_type) for value in document.values()
    )
    return document if is_keyed else None


def read_literal_lines(source: Source, included_ids: Container[str] | None) -> list[dict] | None:
    """Parse Amazon's 2014 metadata, one Python literal per line, without executing it."""
    if source.suffix != ".json":
        return None
    records = []
    with source.open_text() as file:
        first_line = file.readline()
        if not first_line.startswith("{'"):
            return None
        for line_index, line in enumerate(itertools.chain([first_line], file)):
            match = _ASIN_PATTERN.prefixmatch(line)
            is_excluded = match and included_ids is not None and match[1] not in included_ids
            if is_excluded or not line.strip():
                continue
            try:
                record = dict(ast.literal_eval(line))
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
                raise SodaError(
                    f"Line {line_index + 1} of {source} is truncated or is not an item record; "
                    "download the file again."
                ) from error
            record.pop("related", None)  # The largest field; it leaks held-out interactions.
            records.append({str(name): value for name, value in record.items()})
    return records


def _split_columns(source: Source, separator: str, column_count: int) -> list[pa.Array]:
    with source.open_text() as file:
        lines = pa.array([line.rstrip() for line in file if line.strip()], pa.large_string())
    rows = pc.split_pattern(lines, separator)
    invalid_row = pc.index(pc.not_equal(pc.list_value_length(rows), column_count), True).as_py()
    require(
        invalid_row < 0,
        f"Row {invalid_row + 1} of {source} does not have {column_count} fields; "
        "download the file again.",
    )
    return [pc.list_element(rows, index) for index in range(column_count)]


def read_movielens(source: Source) -> pa.Table | None:
    """Read a `::` file of MovieLens 1M or 10M, or the `|` catalogue of 100K; otherwise None."""
    if source.suffix not in (".dat", ".item", ".txt"):
        return None
    with source.open_text() as file:
        first_line = next(filter(str.strip, file), "")
    names: tuple[str, ...]
    if re.prefixmatch(r"(\d+::){2}[\d.]+::\d+\s*$", first_line):
        columns, names = _split_columns(source, "::", 4), _RATING_COLUMNS
    elif re.prefixmatch(r"\d+::", first_line) and first_line.count("::") == 2:
        columns, names = _split_columns(source, "::", 3), _MOVIE_COLUMNS
    elif re.prefixmatch(r"\d+\|", first_line) and first_line.count("|") == 23:
        ids, titles, *other_columns = _split_columns(source, "|", 24)
        indicators = (pc.equal(column, "1").to_pylist() for column in other_columns[4:])
        genre_masks = zip(*indicators, strict=True)
        genres = ["|".join(itertools.compress(_GENRES.split(), mask)) for mask in genre_masks]
        columns, names = [ids, titles, pa.array(genres)], _MOVIE_COLUMNS
    else:
        return None
    return pa.table(columns, names)


def infer_headerless_columns(
    source: Source, first_row: list[str], separator: str
) -> tuple[str, ...] | None:
    """Name the columns of MovieLens TSV or Amazon ratings; None if `first_row` is a header."""
    is_numeric = [bool(NUMERIC_PATTERN.fullmatch(cell)) for cell in first_row]
    if not any(is_numeric):
        return None
    if is_numeric[2:] == [True, True] and float(first_row[2]) <= 5 and len(first_row[3]) >= 9:
        # Amazon's first column is the user in 2014 and the item in 2018.
        is_asin = [bool(re.fullmatch(r"[B\d][\dA-Z]{9}", cell)) for cell in first_row[:2]]
        if is_asin == [True, False]:
            return _RATING_COLUMNS[1], _RATING_COLUMNS[0], *_RATING_COLUMNS[2:]
        is_spaced = separator == "\t" or source.suffix == ".txt"
        if is_asin == [False, True] or (all(is_numeric) and is_spaced):
            return _RATING_COLUMNS
    raise SodaError(
        f"{source} has no header with a recognized id column, and starts with "
        f"{', '.join(first_row[:4])}; add a header such as user_id,item_id,timestamp, "
        "or specify the item column with `columns.item`."
    )


def read_sequence_lines(source: Source) -> dict[str, list[str]]:
    """Read lines of a user and all their items, or of a user and one item, as in SASRec."""
    with source.open_text() as file:
        rows = [fields for line in file if (fields := re.findall(r"[^\s,;]+", line))]
    require(rows, f"{source} has no interactions; export it again.")
    top_user, line_count = Counter(user for user, *_ in rows).most_common(1)[0]
    require(
        line_count == 1 or all(len(row) == 2 for row in rows),
        f"{source} has no recognized header, and {line_count} lines start with {top_user!r}; "
        "add a header such as user_id,item_id,timestamp, or write one line per user: "
        "the user id, then the item ids.",
    )
    if len({len(row) for row in rows}) == 1 and len(rows[0]) > 2:
        _, first_items, *other_columns = zip(*rows, strict=True)
        for kind, pattern in _NON_ITEM_PATTERNS.items():
            require(
                all(map(pattern.fullmatch, first_items))
                or not any(all(map(pattern.fullmatch, column)) for column in other_columns)
                or len(rows) == 1,
                f"{source} has no header, and a column that looks like {kind} and not items; "
                "add a header such as user_id,item_id,rating,timestamp.",
            )
    histories: dict[str, list[str]] = {}
    for user, *items in rows:
        histories.setdefault(user.removesuffix(":"), []).extend(items)
    return histories
