"""Construction of item text from catalogue fields, with HTML removed."""

import html
import html.entities
import math
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from soda_jax.data.strings import Strings

_MARKUP_PATTERN = re.compile(
    r"<(script|style)\b[^<>]*>[^<]*</\1>|<!--[^<>]*-->|</?(?P<name>[a-z]\w*)(?P<rest>[^<>]*)>"
    # Amazon's metadata contains unclosed tags, and entire scripts and style sheets.
    r'|<[a-z]+ [a-z-]+="[^<>]*$|^\s*var aPageStart.*|^\.a-[\w .#-]+\{.*'
    r'|<script\b[^<>]*$|^[^<>"]*" />$',
    re.IGNORECASE | re.DOTALL,
)
# The tags that are markup even without an attribute or a closing tag, unlike <M> or <T>.
_TAG_PATTERN = re.compile(
    r"(?i:br|hr|p|li|[uod]l|d[dt]|div|span|font|center|strong|em|su[bp]|h[1-6]|t[rdh]|t?body|table"
    r"|html|blockquote)|[biu]"
)
# Without a semicolon, `html.unescape` would also replace the start of &copy or &notions.
_ENTITY_PATTERN = re.compile(r"&(#\w+;?|\w+;|(amp|nbsp|quot|[lg]t)\b)")
# Matches any value that `clean_text` may change. The others, nearly all, stay in Arrow memory.
_NEEDS_CLEANING_PATTERN = r"[<>&{\p{C}]|[^\P{Z} ]|  |^ | $|^var "


def _strip_markup(text: str) -> str:
    closed_names = set(re.findall(r"</(\w+)", text.lower()))

    def replace_match(match: re.Match[str]) -> str:
        name, rest = match["name"], match["rest"]
        is_markup = (
            name is None
            or name.lower() in closed_names
            or re.search(r"\s[\w:-]+\s*=|/$", rest)
            or (_TAG_PATTERN.fullmatch(name) and (len(name) > 1 or not rest.strip()))
        )
        return " " if is_markup else match[0]

    return _MARKUP_PATTERN.sub(replace_match, text)


def _unescape_entity(match: re.Match[str]) -> str:
    is_entity = match[1].startswith("#") or match[1] in html.entities.html5
    return html.unescape(match[0]) if is_entity else match[0]


def clean_text(value: Any) -> str:
    """Strip HTML, collapse whitespace and join nested lists with commas.

    >>> clean_text([["Salt &amp; <b>Pepper</b>"], None, "Mills", '<span class="a"'])
    'Salt & Pepper, Mills'
    """
    if isinstance(value, list | tuple):
        return ", ".join(filter(None, map(clean_text, value)))
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_missing else _strip_markup(str(value))
    return " ".join(_ENTITY_PATTERN.sub(_unescape_entity, text).split())


def clean_column(column: pa.ChunkedArray | list[Any]) -> pa.Array:
    if isinstance(column, list) or column.type not in (pa.string(), pa.large_string()):
        values = column if isinstance(column, list) else column.to_pylist()
        return Strings(list(map(clean_text, values))).arrow
    texts = Strings(column).arrow.fill_null("")
    mask = pc.match_substring_regex(texts, _NEEDS_CLEANING_PATTERN)
    return pc.replace_with_mask(texts, mask, clean_column(list(Strings(texts.filter(mask)))))


def _create_empty_column(item_count: int) -> pa.Array:
    return pa.repeat(pa.scalar("", pa.large_string()), item_count)


def _concatenate_strings(*parts: str | pa.Array) -> pa.Array:
    # The kernel's last argument is the separator.
    arguments = (
        pa.scalar(part, pa.large_string()) if isinstance(part, str) else part
        for part in (*parts, "")
    )
    return pc.binary_join_element_wise(*arguments)


def build_item_texts(fields: Sequence[tuple[str, pa.Array]], item_count: int) -> Strings:
    """Build texts such as `title: Kettle. brand: Acme.`, from (label, values) pairs."""
    texts = _create_empty_column(item_count)
    for label, values in fields:
        extended_texts = _concatenate_strings(texts, f" {label}: ", values, ".")
        texts = pc.if_else(pc.equal(values, ""), texts, extended_texts)
    return Strings(pc.utf8_ltrim(texts, " "))


def select_first_values(columns: Sequence[pa.Array], item_count: int) -> Strings:
    """Select every item's first non-empty value in the cleaned `columns`."""
    result = _create_empty_column(item_count)
    for values in columns:
        result = pc.if_else(pc.equal(result, ""), values, result)
    return Strings(result)


def join_values(columns: Sequence[pa.Array], item_count: int) -> Strings:
    """Join every item's non-empty values in the cleaned `columns` with commas."""
    result = _create_empty_column(item_count)
    for values in columns:
        joined = pc.if_else(
            pc.equal(result, ""), values, _concatenate_strings(result, ", ", values)
        )
        result = pc.if_else(pc.equal(values, ""), result, joined)
    return Strings(result)
