"""Resolves the parts of a recipe that depend on the dataset."""

import dataclasses
import logging
import math
from collections.abc import Callable

import numpy as np

from soda_jax.config.budget import Sizes, apply_sizes, plan_sizes
from soda_jax.config.recipe import Recipe
from soda_jax.data.dataset import Dataset
from soda_jax.data.events import TIME
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.errors import require
from soda_jax.models.content_decoder_config import ContentDecoderConfig
from soda_jax.models.generator_config import GeneratorConfig
from soda_jax.tokenization.imported_ids import ImportedIdConfig
from soda_jax.tokenization.lsh import LshConfig
from soda_jax.tokenization.random_ids import RandomIdConfig
from soda_jax.tokenization.rq_vae import RqVaeConfig

logger = logging.getLogger(__name__)

_MIN_STEPS_PER_EPOCH = 64
_BATCH_SIZE_RANGE = 32, 1024
_TARGET_BUDGET = 2_600_000
_EPOCH_RANGE = 4, 20


def resolve_auto_settings(recipe: Recipe, dataset: Dataset) -> Recipe:
    return resolve_sizes(recipe, dataset)[0]


def resolve_sizes(
    recipe: Recipe, dataset: Dataset, adjust_sizes: Callable[[Sizes], Sizes] = dict
) -> tuple[Recipe, Sizes]:
    """Give a small log small batches, for enough steps, and a large one fewer epochs.

    Also return the sizes that depend on the devices, which `adjust_sizes` may replace.
    """
    example_count = dataset.example_count
    target_count = max(example_count, 1)
    batch_size = 2 ** int(math.log2(target_count / _MIN_STEPS_PER_EPOCH))
    batch_size = recipe.batch_size or int(np.clip(batch_size, *_BATCH_SIZE_RANGE))
    if TIME not in dataset.log.columns:
        recipe = _remove_time_features(recipe)
    tokenizer = recipe.tokenizer
    if recipe.shrink_ids:
        tokenizer = tokenizer.shrink_to_catalogue(len(dataset.item_ids))
    recipe = dataclasses.replace(recipe, batch_size=batch_size, tokenizer=tokenizer)
    sizes = adjust_sizes(plan_sizes(recipe, dataset))
    recipe = apply_sizes(recipe, sizes)
    if recipe.total_steps and recipe.epochs is None and example_count:
        recipe = _split_total_steps(recipe, dataset, batch_size)
    epochs = recipe.epochs or int(np.clip(round(_TARGET_BUDGET / target_count), *_EPOCH_RANGE))
    return dataclasses.replace(recipe, epochs=epochs), sizes


def _split_total_steps(recipe: Recipe, dataset: Dataset, batch_size: int) -> Recipe:
    """Set `epochs` and `most_steps` so that their product is `total_steps`, or the least above it.

    Epochs have equal lengths, so they are shortened, by up to half, to a divisor of `total_steps`.
    """
    config, total_steps = recipe.generator, recipe.total_steps
    batches = TrainingBatches(
        dataset.training, config.max_history, batch_size, config.one_pass, recipe.most_steps
    )
    min_epochs = math.ceil(total_steps / batches.step_count)
    epochs = min(range(min_epochs, 2 * min_epochs + 1), key=lambda count: -total_steps % count)
    return dataclasses.replace(recipe, epochs=epochs, most_steps=math.ceil(total_steps / epochs))


def _remove_time_features(recipe: Recipe) -> Recipe:
    generator = recipe.generator
    if isinstance(generator, GeneratorConfig | ContentDecoderConfig):
        generator = dataclasses.replace(generator, elapsed_time=False)
    scorers = tuple(scorer for scorer in recipe.scorers if "times" not in scorer.needs)
    return dataclasses.replace(recipe, generator=generator, scorers=scorers)


def resolve_tokenizer(recipe: Recipe, dataset: Dataset) -> Recipe:
    """Put the tokenizer that `recipe.ids` selects in `recipe.tokenizer`."""
    tokenizer = recipe.tokenizer
    imports_ids = recipe.ids == "auto" and dataset.codes is not None
    if not recipe.generator.uses_semantic_ids or isinstance(tokenizer, ImportedIdConfig):
        return recipe
    require(
        recipe.has_rq_vae_config or not imports_ids,
        f"The data's semantic IDs would replace {type(tokenizer).__name__}; set "
        "Recipe.ids='learned' to ignore them, or prepare the data without `ids`.",
    )
    if isinstance(tokenizer, RqVaeConfig):
        if recipe.ids == "random":
            tokenizer = RandomIdConfig(tokenizer.levels, tokenizer.codebook_size)
        elif recipe.ids == "lsh":
            tokenizer = LshConfig(tokenizer.levels, tokenizer.codebook_size, recipe.seed)
        elif imports_ids and dataset.codes is not None:
            logger.info("The data has semantic IDs, so no tokenizer is trained.")
            tokenizer = ImportedIdConfig.from_codes(dataset.codes, tokenizer.codebook_size)
    tokenizer.check_capacity(len(dataset.item_ids))
    return dataclasses.replace(recipe, tokenizer=tokenizer, ids="learned")
