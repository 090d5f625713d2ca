"""Tests of the report's tree of semantic IDs."""

import numpy as np
from builders import FIXTURES

from soda_jax.data.strings import read_table
from soda_jax.report.tree import build_id_tree
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import RunItems, load_items

RUN = FIXTURES / "format_3/default"


def list_leaves(branch):
    return branch.leaves + [leaf for child in branch.branches for leaf in list_leaves(child)]


def test_build_id_tree_lists_every_item_once_under_its_id():
    items = read_table(RUN / "items.parquet").to_pydict()
    root = build_id_tree(load_items(RunDirectory(RUN)), None, 1000).root
    listed = sorted((leaf.item_id, leaf.title, leaf.codes) for leaf in list_leaves(root))
    assert listed == sorted(zip(items["id"], items["title"], items["semantic_id"], strict=True))
    assert root.branches
    for branch in root.branches:
        prefixes = [leaf.codes[:1] for leaf in list_leaves(branch)]
        assert prefixes == [branch.codes] * branch.item_count


def test_build_id_tree_lists_popular_items_and_counts_all():
    ids = np.random.default_rng(0).integers(4, size=(5000, 4))
    names = [str(item) for item in range(len(ids))]
    root = build_id_tree(RunItems(names, names, ids), np.arange(len(ids)), 200).root
    assert {leaf.item_id for leaf in list_leaves(root)} == set(names[-200:])
    assert root.branches[0].branches
    for branch in root.branches + root.branches[0].branches:
        assert branch.item_count == (ids[:, : len(branch.codes)] == branch.codes).all(axis=1).sum()
