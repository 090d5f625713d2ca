"""Maps users' item ids and titles to item indices, and back."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Bool

from soda_jax.data.strings import Strings
from soda_jax.errors import SodaError, require

_MAX_LISTED_MATCHES = 5
# These scripts attach words to each other without spaces, so a word can start at any character.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD_BOUNDARY = rf"(^|$|[^\pL\pN]|[{_UNSPACED_SCRIPTS}])"


def _split_words(title: str) -> list[str]:
    return re.findall(r"\w+", title.lower())


def _mark_titles_with_word(titles: Strings, word: str) -> Bool[np.ndarray, " title"]:
    is_unspaced = pc.match_substring_regex(word, f"[{_UNSPACED_SCRIPTS}]").as_py()
    pattern = word if is_unspaced else f"{_WORD_BOUNDARY}{word}{_WORD_BOUNDARY}"
    return np.asarray(pc.match_substring_regex(titles.arrow, pattern, ignore_case=True))


def _sort_words_outside_parentheses(title: str) -> list[str]:
    return sorted(_split_words(re.sub(r"\(.*?\)", "", title)))


class ItemIdMap(Mapping[str, str]):
    """Titles by item id."""

    def __init__(self, item_ids: Iterable[str], titles: Strings):
        self.ids, self._titles = list(item_ids), titles
        self._indices = dict(zip(self.ids, range(len(self.ids)), strict=True))

    def __getitem__(self, item_id: str) -> str:
        return self._titles[self._indices[item_id]]

    def __contains__(self, item_id: object) -> bool:
        return item_id in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def get_indices(
        self, item_ids: Iterable[str], source: str, skip_unknown: bool = False
    ) -> list[int]:
        """Look up `item_ids`. An error calls them `source`."""
        require(not isinstance(item_ids, str), f"{source} is a string; give a list of item ids.")
        keys = map(str, item_ids)
        try:
            return [self._indices[key] for key in keys if not skip_unknown or key in self]
        except KeyError as unknown_id:
            raise SodaError(
                f"{source} has the item {unknown_id}, which this run does not know; "
                "remove or correct it."
            ) from None

    def find_item(self, title: str) -> str:
        """Return the id of the only item with this title, or with these whole words in its title.

        >>> titles = Strings(["Matrix, The (1999)", "Matrix Reloaded, The (2003)"])
        >>> [ItemIdMap("ab", titles).find_item(title) for title in ("the matrix", "reloaded")]
        ['a', 'b']
        """
        words, indices = _split_words(title), np.arange(len(self))
        for word in words:
            indices = indices[_mark_titles_with_word(self._titles[indices], word)]
        require(words and len(indices), f"No title has the words of {title!r}; try fewer of them.")
        matches = dict(zip(indices.tolist(), self._titles[indices], strict=True))
        for normalize in (str.lower, _split_words, _sort_words_outside_parentheses):
            key = normalize(title)
            matches = {
                item: text for item, text in matches.items() if normalize(text) == key
            } or matches
        shortest = sorted(matches, key=lambda item: len(matches[item]))[:_MAX_LISTED_MATCHES]
        listing = ", ".join(f"{matches[item]!r} (id {self.ids[item]!r})" for item in shortest)
        require(
            len(matches) == 1,
            f"{len(matches):,} titles fit {title!r}; give more of one, or its id: {listing}.",
        )
        return self.ids[shortest[0]]
