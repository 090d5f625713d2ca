"""Extends a trained run's tables, IDs and weights to new items, and changes no existing entry."""

import dataclasses
import logging
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Float, Int
from scipy import sparse

from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.embeddings.content import ContentSource
from soda_jax.embeddings.item_vectors import ItemVectors
from soda_jax.embeddings.text import embed_texts
from soda_jax.errors import require
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.layers.weights import Weights
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.runs.changes import CatalogueChanges
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import ItemTables, load_item_tables, load_items
from soda_jax.runs.migrations import recover_content_source, recover_text_encoder
from soda_jax.runs.model_files import load_tokenizer
from soda_jax.runs.training_data import load_training_dataset
from soda_jax.runtime.mesh import Mesh
lazy from soda_jax.training.trainer import TrainedModels
lazy from soda_jax.workflows.model_stage import load_models

logger = logging.getLogger(__name__)

# A backbone that `scores_by_content` costs time in proportion to its largest group of siblings.
_MAX_SIBLINGS = 32


def read_content_source(directory: RunDirectory) -> ContentSource:
    manifest = directory.read_manifest()
    return recover_content_source(
        manifest.content, manifest.settings, lambda: load_training_dataset(directory.get_root())
    )


def embed_new_items(
    directory: RunDirectory,
    item_vectors: ItemVectors,
    source: dict[str, str],
    listed: Dataset,
    rows: Int[np.ndarray, " new"],
) -> Float[np.ndarray, "new content_dim"]:
    """Map `rows` of the catalogue `listed` to the space of `item_vectors.content`."""
    if not source:
        dim = len(item_vectors.whitening.mean)
        require(
            listed.vectors is not None and listed.vectors.shape[1] == dim,
            f"{directory} was trained on given vectors of dimension {dim}; "
            "give the new items' in the same space with `vectors`.",
        )
        return item_vectors.whiten_new_items(np.asarray(listed.vectors)[rows])
    require(listed.vectors is None, f"{directory} embeds item text itself; remove `vectors`.")
    encoder = recover_text_encoder(source["text_encoder"], item_vectors.text_revision)
    texts = list(Strings(listed.texts)[rows])
    raw_vectors = embed_texts(encoder, texts, source["text_precision"], Mesh.create())
    return item_vectors.whiten_new_items(raw_vectors)


def load_all_ids(
    directory: RunDirectory, changes: CatalogueChanges
) -> Int[np.ndarray, "item level"]:
    """Return the semantic IDs of the trained items, and then those of the added ones."""
    ids = load_items(directory).semantic_ids
    if not changes.item_ids:
        return ids
    tokenizer, vectors = load_tokenizer(directory).to_module(), load_item_tables(directory).vectors
    assert vectors is not None
    codes = tokenizer.encode_in_chunks(vectors.project_new_items(changes.vectors), Mesh.create())
    return np.vstack([ids, tokenizer.assign_new_ids(ids, codes)])


def extend_item_tables(
    directory: RunDirectory, changes: CatalogueChanges, dataset: Dataset, listed: Dataset
) -> ItemTables:
    """Return the tables of `dataset`, whose items are the trained, the added and then new ones."""
    tables, item_count = load_item_tables(directory), len(dataset.item_ids)
    trained_count = len(load_items(directory).item_ids)
    vectors, collaborative, order = tables.vectors, tables.collaborative, tables.by_popularity
    if vectors and item_count > trained_count:
        content = np.zeros((item_count - trained_count, vectors.content.shape[1]), np.float32)
        if added_count := len(changes.item_ids):
            content[:added_count] = changes.vectors
        new_ids = Strings(dataset.item_ids)[trained_count + added_count :]
        content[added_count:] = _get_new_content(directory, vectors, listed, new_ids)
        vectors = vectors.append_items(content, dataset.log)
    if collaborative is not None:
        collaborative = np.pad(collaborative, ((0, item_count - trained_count), (0, 0)))
    if order is not None:
        order = np.append(order, np.arange(trained_count, item_count, dtype=np.int32))
    return ItemTables(vectors, None, order, collaborative).replace_counts(dataset.log, item_count)


def _get_new_content(
    directory: RunDirectory, vectors: ItemVectors, listed: Dataset, item_ids: Strings
) -> Float[np.ndarray, "new content_dim"]:
    """Return zeros for an item that only its events describe."""
    content = np.zeros((len(item_ids), vectors.content.shape[1]), np.float32)
    source, rows = read_content_source(directory), Strings(listed.item_ids).find_indices(item_ids)
    if source is None:
        return content
    described = np.flatnonzero(rows >= 0)
    if source and listed.vectors is None:
        described = described[[bool(text) for text in Strings(listed.texts)[rows[described]]]]
    if len(described):
        content[described] = embed_new_items(directory, vectors, source, listed, rows[described])
    if missing_count := len(item_ids) - len(described):
        logger.warning(
            "%s new item(s) have no text or vector in `items`, so their events describe them.",
            f"{missing_count:,}",
        )
    return content


def extend_models(
    directory: RunDirectory, changes: CatalogueChanges, tables: ItemTables, item_count: int
) -> TrainedModels:
    """Load the run's models, with an ID and zero embeddings for every new item."""
    tokenizer, _, model = load_models(directory)
    ids: Any = np.arange(item_count, dtype=np.int32)[:, None]
    if tokenizer and tables.vectors:
        ids, vectors = load_all_ids(directory, changes), tables.vectors.vectors
        if len(ids) < item_count:
            module = tokenizer.to_module()
            codes = module.encode_in_chunks(vectors[len(ids) :], Mesh.create())
            if model.to_module().backbone.config.scores_by_content:
                codes = limit_siblings(ids, codes, vectors)
            ids = np.vstack([ids, module.assign_new_ids(ids, codes)])
    return TrainedModels(tokenizer, ids, _resize_model(model, item_count))


def limit_siblings(
    ids: Int[np.ndarray, "item id_level"],
    codes: Int[np.ndarray, "new level"],
    vectors: Float[np.ndarray, "item+new dim"],
) -> Int[np.ndarray, "new level"]:
    """Move each new item whose ID prefix is full to the nearest prefix that is not."""
    length, codes = ids.shape[1] - 1, codes.copy()
    all_prefixes = np.vstack([ids[:, :length], codes[:, :length]])
    prefixes, groups = np.unique(all_prefixes, axis=0, return_inverse=True)
    counts = np.bincount(groups[: len(ids)], minlength=len(prefixes))
    limit = max(_MAX_SIBLINGS, int(counts.max()), -(-len(groups) // len(prefixes)))
    if np.bincount(groups).max() <= limit:
        return codes
    membership = sparse.csr_array((np.ones(len(groups), np.float32), (groups, range(len(groups)))))
    directions = normalize_l2(membership @ vectors)
    for index, group in enumerate(groups[len(ids) :].tolist()):
        if counts[group] >= limit:
            cosines = directions @ vectors[len(ids) + index]
            group = int(np.argmax(np.where(counts < limit, cosines, -np.inf)))
            codes[index, :length] = prefixes[group]
        counts[group] += 1
    return codes


def _resize_model(model: Weights[SequenceModel], item_count: int) -> Weights[SequenceModel]:
    module = model.to_module()
    sizes = dataclasses.replace(module.backbone.sizes, item_count=item_count)

    def build_model(rngs: nnx.Rngs) -> SequenceModel:
        return SequenceModel(module.backbone.config.build(sizes, rngs), module.heads, rngs)

    resized = Weights.create_abstract(build_model)
    arrays: dict[str, Any] = {}
    for name, array in model.arrays.items():
        growth = np.subtract(resized.arrays[name].shape, array.shape)
        arrays[name] = np.pad(array, [(0, size) for size in growth]) if growth.any() else array
    return resized.replace_arrays(arrays)
