"""Fits the tokenizer and trains it alone, on the catalogue."""

import dataclasses
import math

from soda_jax.config.recipe import Recipe
from soda_jax.data.epoch_plan import plan_item_epoch
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.runtime.progress import show_progress
from soda_jax.tokenization.assignment import assign_ids, mutate_tokenizer
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerInputs
from soda_jax.training.epoch import StepInputs
from soda_jax.training.loop import EpochSpec, TrainingLoop
from soda_jax.training.steps import run_tokenizer_step


def pretrain_tokenizer(
    recipe: Recipe,
    tokenizer: Weights[Tokenizer],
    inputs: TokenizerInputs,
    catalogue: Catalogue,
    loop: TrainingLoop,
) -> Weights[Tokenizer]:
    config, progress, items = recipe.pretraining, loop.progress, inputs.distinct_items

    def fit_tokenizer(module: Tokenizer) -> None:
        module.fit(config.select_fit_inputs(inputs), loop.create_epoch_key())

    def restart_dead_codes(module: Tokenizer) -> None:
        module.restart_dead_codes(inputs, loop.create_epoch_key())

    if not progress.is_within_stage:
        tokenizer = mutate_tokenizer(tokenizer, fit_tokenizer, loop.mesh)
    if not (config.epochs and recipe.trains_tokenizer):
        return tokenizer
    steps_per_epoch = math.ceil(len(items) / config.batch_size)
    step_count = steps_per_epoch * config.epochs
    state, objective = loop.start_phase(tokenizer, config.phase, step_count)
    state = loop.restore_if_resuming(state)

    completed_steps = steps_per_epoch * progress.epoch + progress.step
    with show_progress("Pretraining the tokenizer", step_count, completed_steps) as advance:
        while progress.epoch < config.epochs:
            plan = plan_item_epoch(items, config.batch_size, loop.create_epoch_rng())
            step_inputs = StepInputs(None, catalogue, objective)
            spec = EpochSpec(run_tokenizer_step, step_inputs, state.weights, plan)
            state, metrics = loop.run_epoch(spec, state, advance_progress_bar=advance)
            loop.advance_epoch()
            remaining_epochs = config.epochs - progress.epoch
            if config.restart_every and remaining_epochs % config.restart_every == 0:
                weights = mutate_tokenizer(state.weights, restart_dead_codes, loop.mesh)
                state = dataclasses.replace(state, weights=weights)
            if progress.epoch in config.earlier_id_epochs:
                ids = assign_ids(state.weights, inputs).ids
                loop.earlier_ids.append(loop.mesh.shard_arrays(ids))  # type: ignore[arg-type]
            loop.metrics_writer.write_epoch("tokenizer", 0, metrics)
            loop.save_if_due(state, is_last_epoch=not remaining_epochs)
    return state.weights
