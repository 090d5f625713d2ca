"""Reader for item metadata."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from soda_jax.data.columns import Columns
from soda_jax.data.readers.catalogue_schema import (
    KEY_COLUMN_NAMES,
    TITLE_COLUMN_NAMES,
    CatalogueSchema,
    LogItems,
    find_key_column,
    infer_schema,
)
from soda_jax.data.readers.dialects import read_keyed_json, read_literal_lines
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.item_text import (
    build_item_texts,
    clean_column,
    join_values,
    select_first_values,
)
from soda_jax.data.readers.tables import (
    FLOAT_ID_PATTERN,
    ROUNDED_NUMBER_PATTERN,
    build_id_sql,
    create_key_predicate,
    load_table,
    normalize_column_name,
    open_temporary_database,
    quote_identifier,
)
from soda_jax.data.readers.vectors import convert_list_column, read_vectors
from soda_jax.data.strings import Strings
from soda_jax.errors import SodaError, require

logger = logging.getLogger(__name__)

_TOTAL_ROW_IDS = "total", "totals", "grandtotal"
_VECTOR_NAME_PATTERN = re.compile(r"embedding|vector|^(emb|vec)$")
_RECORD_KEY = "id:key"


class ItemTable(NamedTuple):
    ids: Strings
    titles: Strings
    texts: Strings
    categories: Strings
    attributes: dict[str, Strings]
    vectors: Float[np.ndarray, "item dim"] | None = None

    def take_rows(self, rows: np.ndarray) -> ItemTable:
        ids, titles, texts, categories = (column[rows] for column in self[:4])
        attributes = {name: column[rows] for name, column in self.attributes.items()}
        vectors = None if self.vectors is None else self.vectors[rows]
        return ItemTable(ids, titles, texts, categories, attributes, vectors)

    def append_ids(self, ids: Strings) -> ItemTable:
        """Append items whose fields are all empty, to a table without vectors."""
        empty = Strings(pa.repeat("", len(ids)))
        titles, texts, categories = (column + empty for column in self[1:4])
        attributes = {name: column + empty for name, column in self.attributes.items()}
        return ItemTable(self.ids + ids, titles, texts, categories, attributes)

    @classmethod
    def from_ids(cls, ids: Any) -> ItemTable:
        """Create items whose fields are all empty."""
        empty = Strings(pa.repeat("", len(ids)))
        return cls(Strings(ids), empty, empty, empty, {})


class _RawTable(NamedTuple):
    """A catalogue whose columns are read on demand."""

    column_names: list[str]
    read_ids: Callable[[str], pa.Array]
    read_values: Callable[[str], Any]


@contextlib.contextmanager
def _open_table(
    source: Source, columns: Columns, included_ids: Strings | None
) -> Iterator[_RawTable]:
    records = None
    if (records_by_id := read_keyed_json(source, dict)) is not None:
        records = [record | {_RECORD_KEY: key} for key, record in records_by_id.items()]
    elif source.suffix == ".json":
        records = read_literal_lines(source, set(included_ids) if included_ids else None)
    if records is not None:
        require(records, f"{source} has no usable items; export it again.")

        def read_record_ids(name: str) -> pa.Array:
            ids = Strings([str(record.get(name, "")).strip() for record in records])
            return pc.replace_substring_regex(ids.arrow, FLOAT_ID_PATTERN, r"\1")

        names = list(dict.fromkeys(field for record in records for field in record))
        yield _RawTable(names, read_record_ids, lambda name: [x.get(name) for x in records])
        return
    key_tests = [
        create_key_predicate(KEY_COLUMN_NAMES, columns.item_key or columns.item),
        create_key_predicate([TITLE_COLUMN_NAMES], columns.title),
    ]
    with open_temporary_database() as database:

        def fetch_column(sql: str) -> pa.ChunkedArray:
            return pa.table(database.sql(f"SELECT {sql} FROM raw"))[0]

        yield _RawTable(
            load_table(database, source, key_tests),
            lambda name: Strings(fetch_column(build_id_sql(database, source, name))).arrow,
            lambda name: fetch_column(quote_identifier(name)),
        )


def _build_item_table(schema: CatalogueSchema, ids: pa.Array, values: dict[str, Any]) -> ItemTable:
    cleaned = {column: clean_column(values[column]) for column in schema.used_columns}
    fields = [(label, cleaned[column]) for column, label in schema.labels_by_text_column.items()]
    return ItemTable(
        Strings(ids),
        select_first_values([cleaned[column] for column in schema.title_columns], len(ids)),
        build_item_texts(fields, len(ids)),
        join_values([cleaned[column] for column in schema.category_columns], len(ids)),
        {
            name: join_values([cleaned[column] for column in group], len(ids))
            for name, group in schema.columns_by_attribute.items()
        },
    )


def _describe_schema(schema: CatalogueSchema) -> str:
    text_columns = ", ".join(schema.labels_by_text_column)
    attributes = ", ".join(schema.columns_by_attribute)
    text = f"text from {text_columns}" if text_columns else "no text"
    return f"{text}; attributes {attributes}" if attributes else text


def build_log_catalogue(source: Source, table: pa.Table, columns: Columns) -> ItemTable:
    """Build the catalogue from a table of the log's item ids and the requested fields."""
    key, *names = table.column_names
    schema = infer_schema(source, names, columns)
    if not columns.title and not schema.title_columns:
        schema = schema._replace(title_columns=list(schema.labels_by_text_column)[:1])
    logger.info(f"Took each item's earliest values from the log: {_describe_schema(schema)}.")
    return _build_item_table(schema, Strings(table[key]).arrow, {x: table[x] for x in names})


def _find_vectors(
    source: Source, table: _RawTable, names: list[str], has_text: bool
) -> tuple[str, np.ndarray] | None:
    """Return the column of float lists. Beside text, its name must also denote vectors."""
    named_columns = [name for name in names if _VECTOR_NAME_PATTERN.search(name.lower())]
    matrices = {
        name: matrix
        for name in (named_columns if has_text or named_columns else names)
        if (matrix := convert_list_column(table.read_values(name))) is not None
    }
    require(
        len(matrices) <= 1,
        f"{source} has vectors in {' and '.join(matrices)}; keep one column, or provide `vectors`.",
    )
    require(
        matrices or has_text or not named_columns,
        f"{source} has values in {', '.join(named_columns)} that are not lists of floats of one "
        "length; fix them, or provide `vectors`.",
    )
    return next(iter(matrices.items()), None)


def _read_all_rows(
    source: Source, columns: Columns, needs_content: bool, log_items: LogItems | None
) -> tuple[ItemTable, str, str]:
    """Return the items before validation, the key column and a description of the others."""
    included_ids = log_items.ids if log_items and log_items.restricts_catalogue else None
    with _open_table(source, columns, included_ids) as table:
        key = _RECORD_KEY
        if key not in table.column_names or columns.item_key:
            key = find_key_column(source, table.column_names, columns, log_items, table.read_ids)
        names = [name for name in table.column_names if name not in (key, _RECORD_KEY)]
        schema = infer_schema(source, names, columns)
        has_text = bool(schema.labels_by_text_column)
        may_use_vectors = needs_content and not columns.text
        vectors = _find_vectors(source, table, names, has_text) if may_use_vectors else None
        require(
            has_text or vectors or not names or not needs_content or columns.title,
            f"{source} has no title or description column among {', '.join(names)}; "
            "specify the text columns with `columns.text`.",
        )
        ids = table.read_ids(key).fill_null("")
        values = {column: table.read_values(column) for column in schema.used_columns}
    rows: Any = slice(None)
    if included_ids:
        rows = np.flatnonzero(pc.is_in(ids, included_ids.arrow))
        ids = ids.take(rows)
        values = {
            name: [column[row] for row in rows] if isinstance(column, list) else column.take(rows)
            for name, column in values.items()
        }
    items, description = _build_item_table(schema, ids, values), _describe_schema(schema)
    if vectors:
        items = items._replace(vectors=read_vectors(vectors[1], None)[rows])
        description = f"vectors from {vectors[0]}, {description}"
    return items, "id" if key == _RECORD_KEY else key, description


def read_items(
    source: Source, columns: Columns, vectors: Any, log_items: LogItems | None = None
) -> ItemTable:
    """Read the items in file order, with `vectors` or else the file's own, if it has any."""
    items, key, description = _read_all_rows(source, columns, vectors is None, log_items)
    is_restricted = log_items and log_items.restricts_catalogue
    id_mask = np.asarray(pc.not_equal(items.ids.arrow, ""))
    if not id_mask.all():
        require(
            not any(items.texts[np.flatnonzero(~id_mask)]),
            f"{source} has an item without an id; fill in or remove that row.",
        )
        items = items.take_rows(np.flatnonzero(id_mask))
    require(
        items.ids,
        f"{source} has no items{' that occur in the log' if is_restricted else ''}; "
        "export it again.",
    )
    require(
        not pc.any(
            pc.match_substring_regex(items.ids.arrow, f"^{ROUNDED_NUMBER_PATTERN}$")
        ).as_py(),
        f"{source} has ids that were rounded to scientific notation; "
        f"export it again with {key} as text.",
    )
    require(
        items.titles[-1] or normalize_column_name(items.ids[-1]) not in _TOTAL_ROW_IDS,
        f"{source} ends with the summary row {items.ids[-1]!r}, which is not an item; remove it.",
    )
    logger.info(f"Read {len(items.ids):,} items from {source}: ids from {key}, {description}.")
    if blank_count := np.sum(~id_mask):
        logger.info(f"Skipped {blank_count:,} catalogue row(s) with no id and no text.")
    # Amazon's 2018 files contain duplicate rows. With `vectors`, dropping them would make the
    # correspondence between rows and vectors ambiguous.
    allow_exact_duplicates = normalize_column_name(key) == "asin" and vectors is None
    items = _deduplicate_items(source, items, allow_exact_duplicates)
    if vectors is None:
        return items
    return items._replace(vectors=read_vectors(vectors, len(items.ids)))


def _deduplicate_items(source: Source, items: ItemTable, allow_exact_duplicates: bool) -> ItemTable:
    first_rows = np.asarray(pc.index_in(items.ids.arrow, items.ids.arrow))
    duplicate_rows = np.flatnonzero(first_rows != np.arange(len(first_rows)))
    if not len(duplicate_rows):
        return items
    same_text_mask = np.asarray(
        pc.equal(items.texts[duplicate_rows].arrow, items.texts[first_rows[duplicate_rows]].arrow)
    )
    conflicting_rows = duplicate_rows[~(same_text_mask & allow_exact_duplicates)]
    if len(conflicting_rows):
        row = conflicting_rows[0]
        raise SodaError(
            f"{source} lists the item {items.ids[row]!r} "
            f"{np.sum(first_rows == first_rows[row])} times; remove the duplicate rows."
        )
    logger.info(f"Dropped {len(duplicate_rows):,} duplicate catalogue row(s).")
    return items.take_rows(np.unique(first_rows))
