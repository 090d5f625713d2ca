"""The second stage of training: a tokenizer, and the ID that it gives to each item."""

from typing import Any

import numpy as np

from soda_jax.config.recipe import Recipe
from soda_jax.data.dataset import Dataset
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.runs.item_tables import ItemTables
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.assignment import assign_ids
from soda_jax.tokenization.health import measure_tokenizer_health
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerInputs
from soda_jax.training.initialization import create_tokenizer
from soda_jax.training.loop import TrainingLoop
from soda_jax.training.pretraining import pretrain_tokenizer
from soda_jax.training.trainer import TokenizedItems, restore_tokenized_items
from soda_jax.workflows.stage_cache import StageCache


def create_tokenizer_inputs(
    dataset: Dataset, recipe: Recipe, tables: ItemTables, mesh: Mesh
) -> TokenizerInputs | None:
    if not (recipe.generator.uses_semantic_ids and tables.vectors):
        return None
    vectors = tables.vectors
    return TokenizerInputs(
        vectors.vectors, vectors.distinct_items, mesh, recipe.seed, dataset.codes
    )


def create_atomic_ids(item_count: int, mesh: Mesh) -> TokenizedItems:
    """Give each item its index as an ID of one code, for a backbone without semantic IDs."""
    ids: Any = np.arange(item_count, dtype=np.int32)[:, None]
    return TokenizedItems(None, mesh.shard_arrays(ids))


def train_tokenizer(
    recipe: Recipe,
    inputs: TokenizerInputs,
    catalogue: Catalogue,
    loop: TrainingLoop,
    cache: StageCache | None = None,
) -> TokenizedItems:
    """Pretrain the tokenizer, or take it from a later stage's checkpoint or from `cache`."""
    tokenizer = loop.mesh.shard_arrays(create_tokenizer(recipe, inputs.vectors.shape[1]))
    loop.restore_earlier_ids(recipe.pretraining)
    if loop.progress.stage:
        return restore_tokenized_items(tokenizer, loop)

    def run_pretraining() -> Weights[Tokenizer]:
        return pretrain_tokenizer(recipe, tokenizer, inputs, catalogue, loop)

    id_names = [f"ids_after_epoch_{epoch}" for epoch in recipe.pretraining.earlier_id_epochs]

    def compute_cache_entry() -> dict[str, Any]:
        arrays = run_pretraining().arrays
        return copy_to_host(arrays | dict(zip(id_names, loop.earlier_ids, strict=True)))

    if cache and recipe.pretraining.epochs and recipe.trains_tokenizer:
        key = (
            recipe.vectors,
            recipe.tokenizer,
            recipe.pretraining,
            recipe.collaborative,
            recipe.seed,
            inputs.sample_vectors(1),  # Changes with the text encoder's revision.
        )
        arrays = cache.get_or_compute("tokenizer", key, compute_cache_entry)
        loop.earlier_ids = loop.mesh.shard_arrays([arrays.pop(name) for name in id_names])
        pretrained = loop.mesh.shard_arrays(tokenizer.replace_arrays(arrays))
    else:
        pretrained = run_pretraining()
    return assign_and_report_ids("Tokenizer after pretraining", pretrained, inputs, loop)


def assign_and_report_ids(
    title: str, tokenizer: Weights[Tokenizer], inputs: TokenizerInputs, loop: TrainingLoop
) -> TokenizedItems:
    ids, codes = assign_ids(tokenizer, inputs)
    codebook_size = tokenizer.to_module().config.codebook_size
    health = measure_tokenizer_health(inputs.vectors, codes, codebook_size)
    loop.metrics_writer.write_health(title, health)
    return TokenizedItems(tokenizer, loop.mesh.shard_arrays(ids))  # type: ignore[arg-type]
