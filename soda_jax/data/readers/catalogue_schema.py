"""Detection of the role of each column of a catalogue."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from soda_jax.data.columns import ATTRIBUTE_COLUMN_NAMES, NO_COLUMN, Columns
from soda_jax.data.readers.files import Source
from soda_jax.data.readers.log_schema import ITEM_COLUMN_NAMES
from soda_jax.data.readers.tables import find_column, normalize_column_name
from soda_jax.data.strings import Strings
from soda_jax.errors import require

KEY_COLUMN_NAMES = (*ITEM_COLUMN_NAMES, ("id",))
TITLE_COLUMN_NAMES = "title", "name", "productname", "itemname", "movietitle"
# An allowlist: fields such as Amazon's `also_buy` would leak held-out interactions into the text.
_COLUMN_NAMES_BY_LABEL = {
    "title": TITLE_COLUMN_NAMES,
    **ATTRIBUTE_COLUMN_NAMES,
    "description": ("description",),
}
_LABELS = {name: label for label, names in _COLUMN_NAMES_BY_LABEL.items() for name in names}


class LogItems(NamedTuple):
    """The items of the log that a catalogue is joined to."""

    column: str
    ids: Strings
    restricts_catalogue: bool


class CatalogueSchema(NamedTuple):
    labels_by_text_column: dict[str, str]
    """The prefix of each column's value in the item text."""
    title_columns: list[str]
    """An item's title is its first non-empty value in these."""
    category_columns: list[str]
    columns_by_attribute: dict[str, list[str]]

    @property
    def used_columns(self) -> list[str]:
        groups = *self[:3], *self.columns_by_attribute.values()
        return list(dict.fromkeys(itertools.chain(*groups)))


def _get_label(column: str) -> str:
    return _LABELS.get(normalize_column_name(column), column)


def infer_schema(source: Source, names: Sequence[str], columns: Columns) -> CatalogueSchema:
    """Assign roles to `names`, the columns other than the key."""

    def find_columns(field: str, requested_names: Sequence[str]) -> list[str]:
        return [
            str(find_column(source, names, (), f"columns.{field}", name))
            for name in requested_names
            if name != NO_COLUMN
        ]

    def select_columns(candidates: Sequence[str], label: str) -> list[str]:
        return [column for column in candidates if _get_label(column) == label]

    standard = [
        column for key in _LABELS for column in names if normalize_column_name(column) == key
    ]
    text_columns = standard if columns.text is None else find_columns("text", columns.text)
    labels = {column: _get_label(column) for column in text_columns}
    if columns.title:
        titles = find_columns("title", [columns.title])
        if columns.text is None:
            other_labels = {column: label for column, label in labels.items() if label != "title"}
            labels = dict.fromkeys(titles, "title") | other_labels
        labels |= {column: "title" for column in titles if column in labels}
    else:
        titles = select_columns(text_columns, "title") or select_columns(standard, "title")
        fallbacks = ((names, "title"), (text_columns, "name"))
        titles = (
            titles
            or [
                column
                for candidates, suffix in fallbacks
                for column in candidates
                if normalize_column_name(column).endswith(suffix)
            ][:1]
        )
    attributes = {
        label: select_columns(standard, label) for label in sorted(ATTRIBUTE_COLUMN_NAMES)
    }
    if columns.attributes is not None:
        attributes = {column: [column] for column in find_columns("attributes", columns.attributes)}
    attributes = {name: group for name, group in attributes.items() if group}
    return CatalogueSchema(labels, titles, select_columns(standard, "categories"), attributes)


def find_key_column(
    source: Source,
    names: Sequence[str],
    columns: Columns,
    log_items: LogItems | None,
    read_ids: Callable[[str], pa.Array],
) -> str:
    """Return the requested key, the one named as in the log, or the one with most of its ids."""
    if columns.item_key:
        return str(find_column(source, names, (), "columns.item_key", columns.item_key))
    log_name = normalize_column_name(columns.item or (log_items.column if log_items else ""))
    namesakes = [name for name in names if normalize_column_name(name) == log_name]
    candidates = namesakes or [
        name for tier in KEY_COLUMN_NAMES for name in names if normalize_column_name(name) in tier
    ]
    require(
        candidates,
        f"{source} has no item id column among {', '.join(names)}; "
        "specify it with `columns.item_key`.",
    )
    if len(candidates) > 1 and log_items:
        rows = {name: pc.index_in(log_items.ids.arrow, read_ids(name)) for name in candidates}
        best = min(candidates, key=lambda name: rows[name].null_count)
        candidates = [best] + [
            name
            for name in candidates
            if rows[name].null_count == rows[best].null_count and not rows[name].equals(rows[best])
        ]
    elif len(candidates) > 1:
        key = str(find_column(source, candidates, KEY_COLUMN_NAMES, "columns.item_key", None))
        # Shop exports have both an ID and a SKU, and their logs use either.
        generic_ids = [name for name in candidates if normalize_column_name(name) == "id"]
        candidates = [key] if normalize_column_name(key).endswith("id") else [key, *generic_ids]
    require(
        len(candidates) == 1,
        f"{source} has possible item ids in {' and '.join(candidates)}; "
        "choose one with `columns.item_key`.",
    )
    return candidates[0]
