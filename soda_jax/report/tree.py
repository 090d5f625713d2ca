"""The catalogue as a prefix tree of semantic IDs."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from soda_jax.runs.item_tables import RunItems

_MAX_UNSPLIT_LEAVES, _MAX_LABEL_WORDS = 12, 4
_MAX_TITLE_LENGTH = 200
_WORD = re.compile(r"[^\W\d_]{3,}")


class Leaf(NamedTuple):
    codes: list[int]
    item_id: str
    title: str


class Branch(NamedTuple):
    codes: list[int]
    item_count: int
    """Includes the items that are not listed."""
    listed_count: int
    label: str
    branches: list[Branch]
    leaves: list[Leaf]


class IdTree(NamedTuple):
    root: Branch
    code_counts: list[Int[np.ndarray, " code"]]
    """By level, the item count of every used code, in descending order."""


def build_id_tree(
    items: RunItems, event_counts: Int[np.ndarray, " item"] | None, max_items: int
) -> IdTree | None:
    """List the items with the highest `event_counts`, or random ones if that is None.

    IDs of one code, such as SASRec's, have no tree.
    """
    ids = items.semantic_ids
    item_count, level_count = ids.shape
    if level_count == 1:
        return None
    selected: Int[np.ndarray, " listed"]
    if event_counts is None:
        rng = np.random.default_rng(0)
        selected = rng.choice(item_count, min(item_count, max_items), replace=False)
    else:
        selected = np.argsort(-event_counts, kind="stable")[:max_items]
    leaves = {
        item: Leaf(ids[item].tolist(), items.item_ids[item], items.titles[item])
        for item in selected.tolist()
    }
    words = {item: _extract_words(leaf) for item, leaf in leaves.items()}
    document_counts = Counter(word for item_words in words.values() for word in item_words)

    def create_label(listed: list[int]) -> str:
        """Return the repeated words with the highest TF-IDF, or else the first title."""
        word_counts = Counter(word for item in listed for word in words[item])
        weights = {
            word: count * math.log(len(words) / document_counts[word])
            for word, count in word_counts.items()
            if count > 1
        }
        first_leaf = leaves[listed[0]]
        top_words = sorted(weights, key=lambda word: -weights[word])[:_MAX_LABEL_WORDS]
        return ", ".join(top_words) or first_leaf.title or first_leaf.item_id

    def build_branch(
        codes: list[int], members: Int[np.ndarray, " member"], listed: list[int]
    ) -> Branch:
        level, branches, leaf_items = len(codes), [], listed
        if len(listed) > _MAX_UNSPLIT_LEAVES and level < level_count - 1:
            members = members[np.argsort(ids[members, level], kind="stable")]
            starts = np.append(0, np.cumsum(np.bincount(ids[members, level])))
            items_by_code: dict[int, list[int]] = {}
            for item in listed:
                items_by_code.setdefault(leaves[item].codes[level], []).append(item)
            branches = [
                build_branch([*codes, code], members[starts[code] : starts[code + 1]], children)
                for code, children in items_by_code.items()
                if len(children) > 1
            ]
            leaf_items = [children[0] for children in items_by_code.values() if len(children) == 1]
        branches.sort(key=lambda branch: (-branch.item_count, branch.codes))
        branch_leaves = sorted(leaves[item] for item in leaf_items)
        label = create_label(listed)
        return Branch(codes, len(members), len(listed), label, branches, branch_leaves)

    code_counts = [np.sort(np.bincount(codes))[::-1] for codes in ids.T]
    root = build_branch([], np.arange(item_count), list(leaves))
    return IdTree(root, [counts[counts > 0] for counts in code_counts])


def _extract_words(leaf: Leaf) -> list[str]:
    title = "" if leaf.title == leaf.item_id else leaf.title[:_MAX_TITLE_LENGTH]
    return list(dict.fromkeys(_WORD.findall(title.lower())))
