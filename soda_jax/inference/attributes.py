"""Evaluates conditions on item attributes, once for each distinct value."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from soda_jax.data.columns import ATTRIBUTE_COLUMN_NAMES
from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.errors import SodaError, require
from soda_jax.inference.conditions import DATE_PATTERN, Condition, parse_number

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARROW_COMPARISONS = {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_LABELS = {name: label for label, names in ATTRIBUTE_COLUMN_NAMES.items() for name in names}
_DELIMITER = "\x1f"
_LIST_SEPARATORS = ",;|>\u203a"
_LIST_PADDING = r"[\s'\"\[\]]*"  # A list in a CSV cell keeps its brackets and quotes.
_CURRENCY = r"(?:[A-Z]{0,3} ?\p{Sc}|[A-Z]{3} )"
# A unit, a currency or the upper end of a range may follow.
_AMOUNT_PATTERN = (
    rf"^{_CURRENCY}? ?"
    rf"(?P<number>-?(?:\d{{1,3}}(?: \d{{3}})+(?:[.,]\d+)?|[\d.,]*\d)(?:[eE][-+]?\d+)?)"
    r"(?:%|-?\p{Sc}.*| [^\d].*)?$"
)


def collect_attributes(dataset: Dataset) -> dict[str, Sequence[str]]:
    """Return `dataset.attributes`, and its categories unless an attribute has them."""
    attributes = dict(dataset.attributes)
    has_categories = find_attribute("categories", attributes) is not None
    if not has_categories and dataset.categories is not None and any(dataset.categories):
        attributes["categories"] = dataset.categories
    return attributes


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _get_label(name: str) -> str:
    """Return the default attribute that `prepare` would store a column of this name in."""
    return _LABELS.get(_normalize_name(name), _normalize_name(name))


def find_attribute(name: str, names: Iterable[str]) -> str | None:
    """Return the closest of `names`: equal, equal but for case and punctuation, or a synonym.

    >>> find_attribute("Category", ["brand", "categories"])
    'categories'
    """
    names = list(names)
    for normalize in (str, _normalize_name, _get_label):
        if matches := [other for other in names if normalize(other) == normalize(name)]:
            return matches[0]
    return None


def concatenate_attributes(
    first: Mapping[str, Sequence[str]],
    first_count: int,
    second: Mapping[str, Sequence[str]],
    second_count: int,
) -> dict[str, Strings]:
    """Join the attributes of two lists of items. An item without a value gets ""."""
    sources = {name: find_attribute(name, second) for name in first if name in second}
    for name in first.keys() - sources.keys():
        sources[name] = find_attribute(name, (other for other in second if other not in first))
    sources |= {name: name for name in second if name not in sources.values()}

    def get_column(columns: Mapping[str, Sequence[str]], name: str | None, count: int) -> Strings:
        return Strings(columns[name] if name and name in columns else pa.repeat("", count))

    return {
        name: get_column(first, name, first_count) + get_column(second, sources[name], second_count)
        for name in [*first, *(name for name in sources if name not in first)]
    }


def _parse_amounts(values: pa.Array) -> Float[np.ndarray, " value"]:
    """Return NaN for a value that is not a number.

    >>> _parse_amounts(pa.array(["$1,299.50", "1.299,5 €", "12,99", "$5 - $9", "A4"])).tolist()
    [1299.5, 1299.5, 12.99, 5.0, nan]
    """
    numbers = pc.struct_field(pc.extract_regex(values, _AMOUNT_PATTERN), "number")
    numbers = pc.replace_substring(numbers, " ", "")
    # A single comma before three digits separates thousands, and otherwise decimals.
    comma_pattern = r"^[^,]*,(\d\d?|\d{4,})$|\..*,|^-?0?,|^[^,]*\..*\."
    with_comma = pc.replace_substring(pc.replace_substring(numbers, ".", ""), ",", ".")
    with_point = pc.replace_substring(numbers, ",", "")
    numbers = pc.if_else(pc.match_substring_regex(numbers, comma_pattern), with_comma, with_point)
    valid_mask = pc.match_substring_regex(numbers, r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$")
    return pc.if_else(valid_mask, numbers, None).cast(pa.float64()).to_numpy(zero_copy_only=False)


class _Attribute:
    def __init__(self, name: str, values: Strings):
        encoded = values.arrow.dictionary_encode()
        self._name, self._values = name, encoded.dictionary
        self._codes = encoded.indices.to_numpy().astype(np.intp)  # Other types gather slower.
        # A slash is part of many brands, but delimits a path of categories.
        self._separators = _LIST_SEPARATORS + "/" * (_get_label(name) == "categories")
        self._elements = self._delimit_elements(self._values)
        self._numbers = _parse_amounts(self._values)

    def _delimit_elements(self, values: pa.Array) -> pa.Array:
        """Put `_DELIMITER` around each element of a list or path, and ignore letter case."""
        values = pc.utf8_lower(pc.utf8_normalize(values, "NFKC"))
        values = pc.replace_substring_regex(values, r"\s+", " ")
        values = pc.replace_substring_regex(values, "(?s)^(.*)$", r",\1,")
        pattern = f"({_LIST_PADDING}[{self._separators}]{_LIST_PADDING})+"
        return pc.replace_substring_regex(values, pattern, _DELIMITER)

    def _mark_equal_values(self, values: Sequence[str]) -> Bool[np.ndarray, " value"]:
        """Read the distinct values twice at most, however many alternatives there are."""
        numbers = np.array([parse_number(value) for value in values])
        mask = np.isin(self._numbers, numbers)
        patterns = np.array(
            [
                f"^{_DELIMITER}$" if elements == _DELIMITER else re.escape(elements)
                for elements in self._delimit_elements(Strings(values).arrow).to_pylist()
            ],
            object,
        )
        # The digits on either side of a comma in a number are no elements of a list.
        text_mask = np.isnan(numbers)
        for group, scope_mask in ((text_mask, True), (~text_mask, np.isnan(self._numbers))):
            if group.any():
                matches = pc.match_substring_regex(self._elements, "|".join(patterns[group]))
                mask |= np.asarray(matches) & scope_mask
        return mask

    def _mark_ordered_values(self, comparison: str, value: str) -> Bool[np.ndarray, " value"]:
        if math.isnan(number := parse_number(value)):
            kind, valid_mask = "dates", pc.match_substring_regex(self._values, f"^{DATE_PATTERN}")
            dates = pc.replace_substring(
                pc.utf8_slice_codeunits(self._values, 0, len(value)), " ", "T"
            )
            mask = getattr(pc, _ARROW_COMPARISONS[comparison])(dates, value.replace(" ", "T"))
        else:
            kind, valid_mask = "numbers", ~np.isnan(self._numbers)
            mask = _COMPARISONS[comparison](self._numbers, number)
        require(
            np.any(valid_mask),
            f"`filter` has {self._name}{comparison}{value:.40}, but {self._name} has no {kind}, "
            f"only values such as {pc.max(self._values).as_py()!r:.60}; use = or != instead.",
        )
        return np.asarray(mask) & np.asarray(valid_mask)

    def mark_matching_items(self, condition: Condition) -> Bool[np.ndarray, " item"]:
        if condition.operator in _COMPARISONS:
            value_mask = self._mark_ordered_values(condition.operator, condition.values[0])
        else:
            value_mask = self._mark_equal_values(condition.values) ^ (condition.operator == "!=")
        return value_mask.take(self._codes)


class AttributeIndex:
    """The attributes of all items. Each is indexed when a condition first names it."""

    def __init__(self, columns: Mapping[str, Strings]):
        self._columns = columns
        self._attributes: dict[str, _Attribute] = {}

    def _get_attribute(self, name: str) -> _Attribute:
        if name not in self._attributes:
            self._attributes[name] = _Attribute(name, self._columns[name])
        return self._attributes[name]

    def preload(self) -> None:
        for name in self._columns:
            self._get_attribute(name)

    def mark_matching_items(self, condition: Condition) -> Bool[np.ndarray, " item"]:
        """Evaluate `condition` for every item.

        Raises:
            SodaError: If the attribute is unknown, or has no value that the condition can order.
        """
        if (name := find_attribute(condition.attribute, self._columns)) is not None:
            return self._get_attribute(name).mark_matching_items(condition)
        remedy = f"choose from {', '.join(self._columns)}."
        if not self._columns:
            remedy = "it has none, so prepare its data with `columns.attributes`, and train again."
        raise SodaError(
            f"`filter` has the attribute {condition.attribute!r:.60}, which this run does not "
            f"know; {remedy}"
        )
