"""Parses the conditions of a filter, such as `price<20`. No text is ever evaluated as code."""

import math
import re
from typing import NamedTuple

from soda_jax.errors import SodaError, require

DATE_PATTERN = r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d)?)?)?"
_CONDITION_PATTERN = re.compile(r"([^=!<>]+)(==|!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_QUOTED_PATTERN = re.compile(r"\"[^\"]*\"|'[^']*'")
_NUMBER_PATTERN = re.compile(r"[$€£¥₹]?(-?(\d+(\.\d*)?|\.\d+))")
_MAX_CONDITION_LENGTH = 4096


class Condition(NamedTuple):
    attribute: str
    operator: str
    """One of `=`, `!=`, `<`, `<=`, `>` and `>=`."""
    values: tuple[str, ...]
    """The alternatives of `=` and `!=`; otherwise one number or date."""


def parse_number(value: str) -> float:
    """Return NaN unless a condition's `value` is a number, optionally after a currency sign."""
    match = _NUMBER_PATTERN.fullmatch(value)
    return float(match[1]) if match else math.nan


def parse_condition(text: str) -> Condition:
    """Parse `ATTRIBUTE OPERATOR VALUE`.

    >>> parse_condition("category = Tea|Coffee")
    Condition(attribute='category', operator='=', values=('Tea', 'Coffee'))

    Raises:
        SodaError: If `text` has another form, or orders by a value that has no order.
    """
    source = f"`filter` has the condition {text!r:.80}"
    is_text = isinstance(text, str) and len(text) <= _MAX_CONDITION_LENGTH
    match = is_text and _CONDITION_PATTERN.fullmatch(text.encode(errors="replace").decode())
    if not match or not match[1].strip():
        raise SodaError(
            f"{source}; expected an attribute, one of = != < <= > >=, and a value, as in price<20."
        )
    attribute, operator, value = match[1].strip(), match[2].replace("==", "="), match[3].strip()
    if _QUOTED_PATTERN.fullmatch(value):
        values = [value[1:-1]]
    else:
        require(
            not re.search("^>|[=<]", value),
            f"{source}, with more than one operator; give each condition separately, or put the "
            "value in quotes.",
        )
        values = [alternative.strip() for alternative in value.split("|")]
    if operator not in ("=", "!="):
        is_ordered = not math.isnan(parse_number(values[0])) or re.fullmatch(
            DATE_PATTERN, values[0]
        )
        require(
            len(values) == 1 and is_ordered,
            f"{source}; after {operator}, give one number such as 19.99, or a date such as "
            "2024-01-31.",
        )
    return Condition(attribute, operator, tuple(values))
