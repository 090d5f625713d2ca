"""Tests that a run's items all come from one revision of its text encoder."""

import dataclasses
import shutil
import sys
import types

import huggingface_hub
import numpy as np
import pytest
from builders import create_small_shop

from soda_jax import Recipe, SodaError, add_items
from soda_jax.embeddings.content import get_content_source
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.runs.changes import load_changes
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import load_item_tables, save_item_tables
from soda_jax.runtime.mesh import Mesh
from soda_jax.workflows.vector_stage import compute_item_tables, compute_raw_embeddings

SHOP = create_small_shop()
DATASET = dataclasses.replace(SHOP, texts=[f"text {item}" for item in SHOP.item_ids])
NEW_ITEMS = {"id": ["new"], "title": ["new text"]}
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def hub_commits(monkeypatch, tmp_path):
    """The history of a fake repository, whose model embeds the revision as the first component."""
    commits = [OLD_COMMIT]

    class FakeModel:
        def __init__(self, name, revision):
            self.value = commits.index(revision or commits[-1])

        def float(self):
            return self

        def encode(self, texts):
            return [[self.value, index] for index in range(len(texts))]

    def resolve_revision(name, revision):
        return types.SimpleNamespace(resolved=commits[-1])

    fake_module = types.SimpleNamespace(SentenceTransformer=FakeModel)
    monkeypatch.setitem(sys.modules, "sentence_transformers", fake_module)
    monkeypatch.setattr(huggingface_hub, "resolve_revision", resolve_revision)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    return commits


@pytest.fixture
def run(trained_run, tmp_path):
    return RunDirectory(shutil.copytree(trained_run, tmp_path / "run"))


def create_recipe(model="test/model"):
    return Recipe(vectors=VectorConfig(str(model), raw=True))


def embed_dataset(recipe, parent=None):
    return compute_raw_embeddings(DATASET, recipe, Mesh.create(), pytest.fail, parent)


def replace_vectors(run, recipe, **raw_fields):
    """Store the vector stage's result for `recipe` in a finished run."""
    raw = embed_dataset(recipe)._replace(**raw_fields)
    save_item_tables(run, compute_item_tables(DATASET, recipe, raw))
    run.update_manifest(content=get_content_source(DATASET, recipe.vectors))


def test_compute_raw_embeddings_does_not_reuse_the_cache_of_another_revision(hub_commits):
    assert set(embed_dataset(create_recipe()).vectors[:, 0]) == {0}
    hub_commits.append(NEW_COMMIT)
    assert set(embed_dataset(create_recipe()).vectors[:, 0]) == {1}


def test_compute_raw_embeddings_keeps_the_revision_of_the_parent(hub_commits, run):
    replace_vectors(run, create_recipe())
    hub_commits.append(NEW_COMMIT)
    assert set(embed_dataset(create_recipe(), run).vectors[:, 0]) == {0}


def test_add_items_keeps_the_revision_of_the_run(hub_commits, run):
    replace_vectors(run, create_recipe())
    hub_commits.append(NEW_COMMIT)
    add_items(run.path, NEW_ITEMS)
    assert load_changes(run).vectors[0, 0] == 0


def test_add_items_warns_and_uses_the_latest_revision_if_none_is_stored(hub_commits, run, caplog):
    replace_vectors(run, create_recipe(), text_revision=None)
    hub_commits.append(NEW_COMMIT)
    add_items(run.path, NEW_ITEMS)
    assert load_changes(run).vectors[0, 0] == 1
    assert "does not record the revision of test/model" in caplog.text


def test_add_items_rejects_a_changed_model_directory(hub_commits, run, tmp_path):
    (model_directory := tmp_path / "model").mkdir()
    (model_directory / "model.safetensors").write_text("old")
    replace_vectors(run, create_recipe(model_directory))
    add_items(run.path, NEW_ITEMS)
    (model_directory / "model.safetensors").write_text("new")
    with pytest.raises(SodaError, match="differs from the one"):
        add_items(run.path, {"id": ["later"], "title": ["later text"]})
    assert list(load_changes(run).item_ids) == ["new"]


def test_raw_vectors_reach_the_tokenizer_and_new_items_unchanged(run):
    recipe = Recipe(vectors=VectorConfig(raw=True, dim=2))
    raw = compute_raw_embeddings(SHOP, recipe, Mesh.create(), pytest.fail)
    save_item_tables(run, compute_item_tables(SHOP, recipe, raw))
    item_vectors = load_item_tables(run).vectors
    np.testing.assert_array_equal(item_vectors.vectors, SHOP.vectors)
    np.testing.assert_array_equal(item_vectors.whiten_new_items(SHOP.vectors[:2]), SHOP.vectors[:2])
