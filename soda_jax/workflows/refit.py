"""Plans training on events that a run has not learned from: for its refit, or an update."""

import dataclasses

import numpy as np
from jaxtyping import Bool, UInt32

from soda_jax.config.recipe import Recipe
from soda_jax.config.schedule import Stage
from soda_jax.data.dataset import Dataset
from soda_jax.data.training_batches import Examples, find_examples
from soda_jax.kernels.hashing import mix_bits
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.metrics_log import read_best_validation, read_validations

# The trained weights are a minimum, which the full rate would leave.
_LEARNING_RATE_FACTOR = 0.3
# An update replays earlier examples too, so that the model does not forget other users and items.
_UPDATE_EPOCHS, _REPLAY_RATIO, _MIN_REPLAY_BATCHES = 3, 2, 24


def plan_retraining(recipe: Recipe, run: RunDirectory) -> Recipe:
    """Train from new weights, for the epochs that validation chose."""
    if read_validations(run.path):
        recipe = dataclasses.replace(recipe, epochs=int(read_best_validation(run.path)["epoch"]))
    return dataclasses.replace(recipe, validation_users=0)


def plan_fine_tuning(recipe: Recipe, dataset: Dataset) -> tuple[Recipe, Examples]:
    """Continue the last stage on `recipe.refit_share` as many examples as the run trained on.

    If that is less than one epoch, every held-out example stays, and a sample of the others.
    """
    assert recipe.epochs is not None
    examples = find_examples(dataset.log)
    new_mask = examples.positions >= dataset.resolved_offsets[examples.users, 0]
    new_count, old_count = np.sum(new_mask), np.sum(~new_mask)
    epoch_size = old_count
    if recipe.budget_minutes and recipe.most_steps and recipe.batch_size:
        epoch_size = min(old_count, recipe.most_steps * recipe.batch_size)
    budget = recipe.refit_share * recipe.epochs * epoch_size
    examples = _select_examples(examples, new_mask, budget - new_count, ~dataset.user_hashes)
    return _continue_last_stage(recipe, max(int(budget / len(new_mask)), 1)), examples


def plan_update(
    recipe: Recipe, dataset: Dataset, new_event_mask: Bool[np.ndarray, " event"], version: int
) -> tuple[Recipe, Examples] | None:
    """Continue the last stage on the new examples, if any, and on a sample of the others."""
    assert recipe.batch_size is not None
    examples = find_examples(dataset.log)
    new_mask = new_event_mask[dataset.log.starts[examples.users] + examples.positions]
    if not new_mask.any():
        return None
    old_count = max(_REPLAY_RATIO * np.sum(new_mask), _MIN_REPLAY_BATCHES * recipe.batch_size)
    user_keys = mix_bits(dataset.user_hashes) + np.uint32(version)
    examples = _select_examples(examples, new_mask, old_count, user_keys)
    return _continue_last_stage(recipe, _UPDATE_EPOCHS), examples


def _select_examples(
    examples: Examples,
    new_mask: Bool[np.ndarray, " example"],
    old_count: float,
    user_keys: UInt32[np.ndarray, " user"],
) -> Examples:
    """Keep about `old_count` of the old examples. Sampling whole users keeps their windows full."""
    user_mask = mix_bits(user_keys) / 2**32 < old_count / max(np.sum(~new_mask), 1)
    return examples.select(new_mask | user_mask[examples.users])


def _continue_last_stage(recipe: Recipe, epochs: int) -> Recipe:
    phase = recipe.active_stages[-1].recommender
    learning_rate = phase.optimizer.learning_rate * _LEARNING_RATE_FACTOR
    optimizer = phase.optimizer.replace(learning_rate=learning_rate)
    stage = Stage(dataclasses.replace(phase, optimizer=optimizer))
    return dataclasses.replace(recipe, stages=(stage,), epochs=epochs, validation_users=0)
