"""Tests of finding an item by its title."""

import pytest

from soda_jax import SodaError
from soda_jax.data.strings import Strings
from soda_jax.inference.item_id_map import ItemIdMap

TITLES = "Superman (1978)", "Éclair's Pick-Up", "Alien 3", "Aliens 30", "千と千尋の神隠しDVD"
ITEM_MAP = ItemIdMap("abcde", Strings(TITLES))


@pytest.mark.parametrize(
    ("words", "expected"),
    [("up", "b"), ("ÉCLAIR", "b"), ("alien", "c"), ("3", "c"), ("千尋", "e"), ("dvd", "e")],
)
def test_find_item_matches_whole_words(words, expected):
    assert ITEM_MAP.find_item(words) == expected


@pytest.mark.parametrize("words", ["super", "man", "clair", "197"])
def test_find_item_rejects_part_of_word(words):
    with pytest.raises(SodaError, match="No title"):
        ITEM_MAP.find_item(words)
