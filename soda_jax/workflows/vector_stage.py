"""The first stage of training: item vectors and counts."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from soda_jax.config.recipe import Recipe
from soda_jax.data.dataset import Dataset
from soda_jax.embeddings.content import has_content, load_content_vectors, resolve_content_encoder
from soda_jax.embeddings.cooccurrence import compute_cooccurrence_vectors
from soda_jax.embeddings.item_vectors import ItemVectors
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.embeddings.whitening import compute_principal_components
from soda_jax.layers.weights import Weights
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import ItemTables, load_item_tables
from soda_jax.runtime.mesh import Mesh

logger = logging.getLogger(__name__)

# SASRec's cost per example is linear in the catalogue, and from a few events per item it learns
# far less than counting does.
_MAX_SASREC_ITEMS = 50_000
_MIN_SASREC_EVENTS_PER_ITEM = 10


class RawEmbeddings(NamedTuple):
    """What takes the whole mesh to compute. The rest of the stage runs on one host."""

    vectors: Float[np.ndarray, "item raw"] | None = None
    """None for co-occurrence vectors, and in a run without vectors."""
    collaborative: Float[np.ndarray, "item width"] | None = None
    text_revision: str | None = None


def _select_vector_source(dataset: Dataset, config: VectorConfig) -> str:
    if config.source != "auto":
        return config.source
    if has_content(dataset):
        return "content"
    source = config.without_content
    if source == "auto":
        max_items = min(
            _MAX_SASREC_ITEMS, len(dataset.training.events) / _MIN_SASREC_EVENTS_PER_ITEM
        )
        source = "collaborative" if len(dataset.item_ids) <= max_items else "cooccurrence"
    logger.info("No text distinguishes the items, so the run uses %s vectors.", source)
    return source


def compute_raw_embeddings(
    dataset: Dataset,
    recipe: Recipe,
    mesh: Mesh,
    train_sasrec: Callable[[], Float[np.ndarray, "item width"]],
    parent: RunDirectory | None = None,
) -> RawEmbeddings:
    """Compute the vectors, with the text encoder's revision of a refit's `parent`."""
    if not recipe.uses_vectors:
        return RawEmbeddings()
    source, is_regularized = (
        _select_vector_source(dataset, recipe.vectors),
        "collaborative" in recipe.needs,
    )
    vectors = encoder = None
    if source == "content":
        parent_vectors = load_item_tables(parent).vectors if parent else None
        revision = parent_vectors.text_revision if parent_vectors else None
        encoder = resolve_content_encoder(dataset, recipe.vectors, revision)
        vectors = load_content_vectors(dataset, recipe.vectors, mesh, encoder)
    embeddings = train_sasrec() if source == "collaborative" or is_regularized else None
    return RawEmbeddings(
        embeddings if source == "collaborative" else vectors,
        embeddings if is_regularized else None,
        encoder.revision if encoder else None,
    )


def compute_item_tables(
    dataset: Dataset, recipe: Recipe, raw: RawEmbeddings = RawEmbeddings()
) -> ItemTables:
    log, item_count, config = dataset.training, len(dataset.item_ids), recipe.vectors
    vectors = collaborative = None
    if recipe.uses_vectors:
        raw_vectors = raw.vectors
        if raw_vectors is None:
            rng = np.random.default_rng(recipe.seed)
            raw_vectors = compute_cooccurrence_vectors(log, item_count, config.dim, rng)
        vectors = ItemVectors.from_raw(raw_vectors, log, config)
        vectors = vectors._replace(text_revision=raw.text_revision)
    if vectors and raw.collaborative is not None:
        vector_dim = vectors.vectors.shape[1]
        tokenizer = Weights.create_abstract(lambda rngs: recipe.tokenizer.build(vector_dim, rngs))
        latent_dim = tokenizer.to_module().latent_dim
        collaborative = compute_principal_components(raw.collaborative, latent_dim)
    tables = ItemTables(vectors, None, log.sort_by_popularity(item_count), collaborative)
    return tables.replace_counts(log, item_count)
