"""Chooses a model's size and schedule from the data, the devices and `Recipe.budget_minutes`.

Speeds are nominal, not measured, so the load on a machine changes no result.
"""

import ast
import dataclasses
import functools
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from soda_jax.config.recipe import Recipe
from soda_jax.data.dataset import Dataset
from soda_jax.data.training_batches import find_examples
from soda_jax.models.content_decoder_config import ContentDecoderConfig

type Sizes = dict[str, float]
"""Values by their path in `Recipe.get_settings`."""

_BACKBONE_PATH = "Recipe.generator"
# Pairs of the longest history and the depth, in ascending cost.
_MODEL_SIZES = (50, 1), (100, 2), (200, 3), (400, 4)
_MIN_HISTORY, _HISTORY_QUANTILE = 20, 0.75
_EXAMPLES_FOR_TWO_LAYERS = 2**18
_ITEM_DROPOUT_SCALE, _ITEM_DROPOUT_POWER, _MAX_ITEM_DROPOUT = 2.0, -2 / 3, 0.45
_MIN_EPOCHS, _EPOCHS_FOR_LARGER_MODEL, _MAX_EPOCHS = 4, 10, 60
# Multiply-adds of the forward pass that a second of training covers.
_SPEED_PER_CPU, _CPU_SCALING, _SPEED_PER_ACCELERATOR = 6.8e9, 0.5, 5e11
_SETUP_SHARE = 0.1
# In training targets: the search for one validation target, and fitting the mixers.
_COST_PER_VALIDATION_TARGET, _COST_PER_VALIDATION = 6, 40_000
_MAX_VALIDATION_SHARE, _MAX_VALIDATION_INTERVAL, _MAX_VALIDATION_COUNT = 1 / 3, 5, 8


def get_nominal_speed() -> float:
    if jax.default_backend() == "cpu":
        return _SPEED_PER_CPU * (os.process_cpu_count() or 1) ** _CPU_SCALING
    return _SPEED_PER_ACCELERATOR * jax.device_count()


def _estimate_target_cost(config: ContentDecoderConfig, recipe: Recipe) -> float:
    """Count multiply-adds, with a factor for those that memory bandwidth limits."""
    width, attention_width = config.width, config.heads * config.head_dim
    layer = 2 * width * (2 * attention_width + config.mlp_dim)
    layer += 4 * config.max_history * attention_width
    key_dim = width + recipe.vectors.dim
    codes = getattr(recipe.tokenizer, "levels", 1) * (
        layer + recipe.tokenizer.codebook_size * key_dim / 2
    )
    terms = (term for stage in recipe.active_stages for term in stage.recommender.active_losses)
    negatives = max(getattr(term, "negatives", 0) for term in terms)
    return config.layers * layer + codes + 2 * negatives * width + 4 * width * key_dim


def _plan_validation(recipe: Recipe, dataset: Dataset) -> tuple[int, float]:
    """Return the epochs between validations, and their cost per epoch in training targets."""
    target_count = len(dataset.get_holdout("valid").users) if dataset.holds_out else 0
    cost = _COST_PER_VALIDATION_TARGET * min(target_count, recipe.validation_users)
    cost += _COST_PER_VALIDATION
    interval = math.ceil(cost / max(dataset.example_count, 1) / _MAX_VALIDATION_SHARE)
    interval = min(interval, _MAX_VALIDATION_INTERVAL)
    return interval, cost / interval


def _select_item_dropout(config: ContentDecoderConfig, dataset: Dataset) -> float:
    """Few examples per embedding overfit, whereas with many, dropout only slows learning."""
    embedding_count = min(len(dataset.item_ids), config.item_embeddings)
    rate = (
        _ITEM_DROPOUT_SCALE
        * (max(dataset.example_count, 1) / embedding_count) ** _ITEM_DROPOUT_POWER
    )
    return round(min(rate, _MAX_ITEM_DROPOUT), 2)


def _plan_epochs(recipe: Recipe, dataset: Dataset, epochs: float) -> Sizes:
    """Keep a few epochs, for validation to choose from, even if they have to be shortened."""
    sizes: Sizes = {"Recipe.epochs": int(np.clip(epochs, _MIN_EPOCHS, _MAX_EPOCHS))}
    if not recipe.most_steps:
        step_count = epochs / _MIN_EPOCHS * dataset.example_count / (recipe.batch_size or 1)
        sizes["Recipe.most_steps"] = math.ceil(step_count) if epochs < _MIN_EPOCHS else 0
    return sizes


def plan_sizes(recipe: Recipe, dataset: Dataset) -> Sizes:
    """Return the sizes that `recipe` leaves open. Its batch size and tokenizer must be resolved."""
    config = recipe.generator
    if not isinstance(config, ContentDecoderConfig):
        is_open = recipe.validate_every is None
        return {"Recipe.validate_every": _plan_validation(recipe, dataset)[0]} if is_open else {}
    # Planning reads the whole log, so it is done only for the sizes that are open.
    plan_validation = functools.cache(functools.partial(_plan_validation, recipe, dataset))

    def count_epochs(sized: ContentDecoderConfig) -> float:
        work = 60 * (recipe.budget_minutes or math.inf) * (1 - _SETUP_SHARE) * get_nominal_speed()
        targets_per_epoch = dataset.example_count * (1 + recipe.refit_share) + plan_validation()[1]
        return work / _estimate_target_cost(sized, recipe) / targets_per_epoch

    sized, open_names = config, [x for x in ("max_history", "layers") if not getattr(config, x)]
    if open_names:
        candidates = _list_model_sizes(config, dataset)
        affordable = [x for x in candidates if count_epochs(x) >= _EPOCHS_FOR_LARGER_MODEL]
        sized = (affordable or candidates[:1])[-1]
    sizes = {f"{_BACKBONE_PATH}.{name}": getattr(sized, name) for name in open_names}
    if config.item_dropout is None:
        sizes[f"{_BACKBONE_PATH}.item_dropout"] = _select_item_dropout(config, dataset)
    if recipe.budget_minutes and not (recipe.epochs or recipe.total_steps):
        sizes |= _plan_epochs(recipe, dataset, count_epochs(sized))
    if recipe.validate_every is None:
        interval, _ = plan_validation()
        # In a long schedule, one epoch adds less than the noise of a validation.
        min_interval = sizes.get("Recipe.epochs", recipe.epochs or 0) // _MAX_VALIDATION_COUNT
        sizes["Recipe.validate_every"] = max(interval, min(min_interval, _MAX_VALIDATION_INTERVAL))
    return sizes


def _list_model_sizes(config: ContentDecoderConfig, dataset: Dataset) -> list[ContentDecoderConfig]:
    """Limit the history to what most examples have, and add a layer as their count doubles."""
    lengths = find_examples(dataset.training).history_lengths
    history = np.quantile(lengths, _HISTORY_QUANTILE) if len(lengths) else 0
    max_history = max(10 * math.ceil(history / 10), _MIN_HISTORY)
    max_layers = 1 + (len(lengths) // _EXAMPLES_FOR_TWO_LAYERS).bit_length()
    return [
        dataclasses.replace(
            config,
            max_history=config.max_history or min(length, max_history),
            layers=config.layers or min(layers, max_layers),
        )
        for length, layers in _MODEL_SIZES
    ]


def restore_sizes(sizes: Sizes, settings: Mapping[str, str]) -> Sizes:
    """Take the values that a run recorded, so that it resumes on other devices."""
    return {path: ast.literal_eval(settings.get(path, str(size))) for path, size in sizes.items()}


def apply_sizes(recipe: Recipe, sizes: Sizes) -> Recipe:
    fields: dict[str, dict[str, Any]] = {"Recipe": {}, _BACKBONE_PATH: {}}
    for path, size in sizes.items():
        parent, _, name = path.rpartition(".")
        fields[parent][name] = size
    generator = dataclasses.replace(recipe.generator, **fields[_BACKBONE_PATH])  # type: ignore[type-var]
    return dataclasses.replace(recipe, generator=generator, **fields["Recipe"])
