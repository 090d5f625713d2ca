"""The third stage of training starts here: with a new model, or that of a finished run."""

import logging
from typing import Any

import jax

from soda_jax.models.backbone import Backbone
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import load_items
from soda_jax.runs.model_files import load_model, load_tokenizer
from soda_jax.runtime.cluster import broadcast_from_leader
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.precision import get_operand_dtype
from soda_jax.tokenization.semantic_ids import check_id_groups
from soda_jax.training.initialization import create_model
from soda_jax.training.trainer import TokenizedItems, TrainedModels, Trainer

logger = logging.getLogger(__name__)


def load_models(run: RunDirectory) -> TrainedModels:
    tokenizer = load_tokenizer(run) if run.read_manifest().tokenizer else None
    ids: Any = load_items(run).semantic_ids
    return TrainedModels(tokenizer, ids, load_model(run))


def add_model(trainer: Trainer, tokenized: TokenizedItems, tables: Catalogue) -> TrainedModels:
    """Initialize a model for the tokenizer's IDs and the host's `tables`."""
    recipe, mesh, ids = trainer.recipe, trainer.loop.mesh, copy_to_host(tokenized.ids)
    tokenizer = tokenized.tokenizer and tokenized.tokenizer.to_module()
    item_count, id_length = ids.shape
    codebook_size = tokenizer.config.codebook_size if tokenizer else item_count
    dims = (0 if table is None else table.shape[1] for table in (tables.vectors, tables.content))
    sizes = CatalogueSizes(item_count, id_length, codebook_size, *dims)
    latent_dim = tokenizer.latent_dim if tokenizer else 0
    model = create_model(recipe, sizes, latent_dim, tables.replace_ids(ids))
    backbone = model.to_module().backbone
    check_id_groups(ids, backbone.group_count)
    if type(backbone).fit is not Backbone.fit:  # Hosts may round differently.
        model = broadcast_from_leader(model)
    logger.info(
        "Training %s parameters on %s targets, on %d %s device(s) in %s.",
        f"{sum(array.size for array in model.parameters.values()):,}",
        f"{trainer.batches.example_count:,}",
        mesh.size,
        jax.default_backend().upper(),
        get_operand_dtype(recipe.generator.precision),
    )
    return TrainedModels(*tokenized, mesh.shard_arrays(model))
