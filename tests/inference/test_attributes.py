"""Tests of parsing conditions and evaluating them on attributes."""

import numpy as np
import pytest

from soda_jax import Options, SodaError
from soda_jax.data.strings import Strings
from soda_jax.inference.attributes import AttributeIndex, concatenate_attributes
from soda_jax.inference.conditions import parse_condition

COLUMNS = {
    "categories": [
        "Tea",
        "Food, Green Tea",
        "Food > TEA > Black",
        "['Mugs', 'Tea']",
        "",
        "Gift/Tea",
    ],
    "brand": ["AC/DC", "Acme, Inc.", "acme", "", "A=B|C", "Müller"],
    "price": ["$12.99", "20", "", "$1,299.00", "19,50 €", "on request"],
    "In Stock": ["True", "False", "true", "", "False", "True"],
    "released": ["2023-12-31", "2024-01-01 09:30:00", "2024-02-01", "", "soon", "2024-01-01"],
}


def find_matching_items(condition, columns=COLUMNS):
    index = AttributeIndex({name: Strings(values) for name, values in columns.items()})
    return np.flatnonzero(index.mark_matching_items(parse_condition(condition))).tolist()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("category=Tea", [0, 2, 3, 5]),
        ("Categories == green  tea", [1]),
        ("category=Food>Tea", [2]),
        ("category=Mugs | Food", [1, 2, 3]),
        ("category!=Tea", [1, 4]),
        ("category=Te", []),
        ("category=.*", []),
        ("category=", [4]),
        ("category!=", [0, 1, 2, 3, 5]),
        ("brand=ac/dc", [0]),
        ("brand=AC", []),
        ("brand=Acme, Inc.", [1]),
        ("brand='A=B|C'", [4]),
        ("brand=MÜLLER", [5]),
        ("price<20", [0, 4]),
        ("price<=$20", [0, 1, 4]),
        ("price>20", [3]),
        ("price>=19.5", [1, 3, 4]),
        ("price=12.99", [0]),
        ("price=19", []),
        ("price!=20.0", [0, 2, 3, 4, 5]),
        ("in_stock=true", [0, 2, 5]),
        ("released>=2024-01-01", [1, 2, 5]),
        ("released<=2024-01", [0, 1, 5]),
        ("brand=__import__('os').getcwd()", []),
    ],
)
def test_mark_matching_items_selects_expected_items(condition, expected):
    assert find_matching_items(condition) == expected


def test_mark_matching_items_finds_element_of_list_of_numbers():
    sizes = ["38, 40", "40", "400", "40|42", "40, 100", "1,40 €", "40 000"]
    assert find_matching_items("size=40", {"size": sizes}) == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("colour=red", "'colour'.*choose from categories, brand, price, In Stock, released"),
        ("brand<3", "brand has no numbers"),
        ("price<2024-01-01", "price has no dates"),
    ],
)
def test_mark_matching_items_rejects_inapplicable_condition(condition, expected):
    with pytest.raises(SodaError, match=expected):
        find_matching_items(condition)


@pytest.mark.parametrize(
    "conditions",
    [
        "price<20",
        ["Tea"],
        ["=Tea"],
        ["price=<20"],
        ["price<cheap"],
        ["a=b and c<2"],
        ["a<1|2"],
        [3],
    ],
)
def test_options_rejects_malformed_filter(conditions):
    with pytest.raises(SodaError, match="`filter`"):
        Options(filter=conditions)


def test_concatenate_attributes_joins_synonyms_and_fills_missing_values():
    first, second = {"Genre": ["a"], "stock": ["1"]}, {"categories": ["b"], "price": ["2"]}
    expected = {"Genre": ["a", "b"], "stock": ["1", ""], "price": ["", "2"]}
    assert concatenate_attributes(first, 1, second, 1) == expected
