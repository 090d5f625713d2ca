"""Runs a recipe's stages: recommender epochs, with tokenizer epochs between them if any."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from soda_jax.config.recipe import Recipe
from soda_jax.config.schedule import Distillation, Stage
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.errors import require
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.runtime.allocator import release_memory
from soda_jax.runtime.cluster import run_on_leader
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.progress import show_progress
from soda_jax.tokenization.assignment import assign_ids
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerInputs
from soda_jax.training.epoch import StepInputs, select_step
from soda_jax.training.loop import EpochSpec, TrainingLoop, get_codebooks
from soda_jax.training.steps import (
    Objective,
    TrainState,
    copy_arrays,
    create_train_state,
    reads_histories,
    run_recommender_step,
    run_tokenizer_step,
)
from soda_jax.training.validation import ValidationResult, Validator

logger = logging.getLogger(__name__)


class TokenizedItems(NamedTuple):
    tokenizer: Weights[Tokenizer] | None
    """None for a backbone without semantic IDs."""
    ids: Int[Array, "item level"]


class TrainedModels(NamedTuple):
    tokenizer: Weights[Tokenizer] | None
    ids: Int[Array, "item level"]
    model: Weights[SequenceModel]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _StageState:
    """What a stage's checkpoints hold."""

    tokenizer: TrainState[Tokenizer] | None
    """None unless the stage alternates."""
    recommender: TrainState[SequenceModel]
    ids: Int[Array, "item level"]
    best: TrainedModels

    @property
    def current(self) -> TrainedModels:
        tokenizer = self.tokenizer.weights if self.tokenizer else self.best.tokenizer
        return TrainedModels(tokenizer, self.ids, self.recommender.weights)


class _StagePlan(NamedTuple):
    stage_index: int
    stage: Stage
    epochs: int
    objective: Objective
    tokenizer_objective: Objective | None = None
    tokenizer_reads_histories: bool = False


def restore_tokenized_items(tokenizer: Weights[Tokenizer], loop: TrainingLoop) -> TokenizedItems:
    """Restore the best tokenizer and its IDs from a checkpoint that a stage wrote."""
    template = {"best": {"tokenizer": tokenizer, "ids": np.zeros(0, np.int32)}}
    best = loop.checkpointer.restore_arrays(template)["best"]
    return TokenizedItems(**loop.mesh.shard_arrays(best))  # type: ignore[arg-type]


def _compute_changed_share(
    ids: Int[Array | np.ndarray, "item level"], other_ids: Int[Array, "item level"]
) -> float:
    return float((copy_to_host(ids) != copy_to_host(other_ids)).any(axis=1).mean())


@dataclasses.dataclass
class Trainer:
    """Reads the training split and the validation targets, and never a test target."""

    recipe: Recipe
    batches: TrainingBatches
    tables: Catalogue
    """On the devices, without IDs."""
    tokenizer_inputs: TokenizerInputs | None
    validator: Validator | None
    loop: TrainingLoop
    distilled_batches: Mapping[Distillation, TrainingBatches] = dataclasses.field(
        default_factory=dict
    )
    _catalogues: dict[int, Catalogue] = dataclasses.field(default_factory=dict, init=False)
    """By the `id` of their IDs, which they keep alive."""

    def _get_batches(self, stage: Stage) -> TrainingBatches:
        return self.distilled_batches[stage.distillation] if stage.distillation else self.batches

    def run_stages(self, best: TrainedModels) -> TrainedModels:
        """Train from the given models, and return those with the best validation score."""
        progress = self.loop.progress
        plans = [
            self._plan_stage(index, stage, epochs, best)
            for index, (stage, epochs) in enumerate(self.recipe.get_stage_epochs(), 1)
            if epochs and index >= progress.stage
        ]
        if self.loop.can_compile_ahead:
            for plan in plans:
                self._compile_stage(plan, best)
        for plan in plans:
            if plan.stage_index > progress.stage:
                progress.stage, progress.epoch, progress.stale_validations = plan.stage_index, 0, 0
            best = self._run_stage(plan, best)
        return best

    def _plan_stage(self, index: int, stage: Stage, epochs: int, best: TrainedModels) -> _StagePlan:
        """The plan depends on the structure of `best`, which no stage changes."""
        loop, steps = self.loop, self._get_batches(stage).step_count
        create_objective = functools.partial(
            Objective.from_phase,
            dropout_rate=self.recipe.dropout,
            microbatches=self.recipe.microbatches,
            seed=loop.seed,
            stage=index,
        )
        plan = _StagePlan(index, stage, epochs, create_objective(stage.recommender, steps * epochs))
        if not (stage.tokenizer and best.tokenizer and self.recipe.trains_tokenizer):
            return plan
        step_count = steps * math.ceil(epochs / stage.tokenizer_every)
        objective = create_objective(stage.tokenizer, step_count)
        needs_histories = reads_histories(
            best.tokenizer,
            best.model,
            self._attach_ids(best.ids),
            loop.prepare_losses(objective, get_codebooks(best.tokenizer)),
            select_step(self.batches.plan_epoch(loop.create_epoch_rng()).build_steps(0, 1), 0),
        )
        return plan._replace(
            tokenizer_objective=objective, tokenizer_reads_histories=needs_histories
        )

    def _compile_stage(self, plan: _StagePlan, best: TrainedModels) -> None:
        loop, rng = self.loop, self.loop.create_epoch_rng()

        def compile_step(spec: EpochSpec, weights: Weights[Any]) -> None:
            state = jax.eval_shape(create_train_state, weights, spec.inputs.objective.optimizer)
            shardings = loop.mesh.get_shardings(state)
            state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, shardings)
            loop.compile_ahead(plan.stage_index, spec, state)

        if plan.tokenizer_objective and best.tokenizer:
            compile_step(self._plan_tokenizer_epoch(plan, best, rng), best.tokenizer)
        catalogue = self._create_catalogue(plan.stage, best)
        compile_step(self._plan_recommender_epoch(plan, best, catalogue, rng), best.model)

    def _create_state(self, plan: _StagePlan, best: TrainedModels) -> _StageState:
        def start_model(weights: Weights[Any], objective: Objective) -> TrainState[Any]:
            return self.loop.mesh.shard_arrays(create_train_state(weights, objective.optimizer))

        state = _StageState(None, start_model(best.model, plan.objective), best.ids, best)
        if plan.tokenizer_objective and best.tokenizer:
            state.tokenizer = start_model(best.tokenizer, plan.tokenizer_objective)
        return state

    def _plan_recommender_epoch(
        self,
        plan: _StagePlan,
        models: TrainedModels,
        catalogue: Catalogue,
        rng: np.random.Generator,
    ) -> EpochSpec:
        inputs = StepInputs(models.tokenizer, catalogue, plan.objective)
        rows = self._get_batches(plan.stage).plan_epoch(rng)
        return EpochSpec(run_recommender_step, inputs, models.tokenizer, rows)

    def _plan_tokenizer_epoch(
        self, plan: _StagePlan, models: TrainedModels, rng: np.random.Generator
    ) -> EpochSpec:
        assert plan.tokenizer_objective
        model = models.model if plan.tokenizer_reads_histories else None
        inputs = StepInputs(model, self._attach_ids(models.ids), plan.tokenizer_objective)
        rows = self._get_batches(plan.stage).plan_epoch(rng, plan.tokenizer_reads_histories)
        return EpochSpec(run_tokenizer_step, inputs, models.tokenizer, rows)

    def _run_stage(self, plan: _StagePlan, best: TrainedModels) -> TrainedModels:
        loop, progress, stage, epochs = self.loop, self.loop.progress, plan.stage, plan.epochs
        state = loop.restore_if_resuming(self._create_state(plan, best))
        catalogue = self._create_catalogue(stage, state.current)
        steps = self._get_batches(stage).step_count

        description = f"Training, stage {progress.stage} of {len(self.recipe.stages)}"
        with show_progress(description, steps * epochs, steps * progress.epoch) as advance:
            while progress.epoch < epochs and progress.stale_validations < stage.patience:
                rng = loop.create_epoch_rng()
                if state.tokenizer and progress.epoch % stage.tokenizer_every == 0:
                    spec = self._plan_tokenizer_epoch(plan, state.current, rng)  # Advances `rng`.
                    if progress.step < steps:
                        self._run_tokenizer_epoch(spec, state)
                        catalogue = self._create_catalogue(stage, state.current)
                advance(progress.step % steps)
                # Counted from the end, so that the last epoch trains on the final IDs.
                id_tables = [*loop.earlier_ids, state.ids]
                ids = id_tables[(progress.epoch - epochs) % len(id_tables)]
                tables = self._attach_ids(ids)._replace(latents=catalogue.latents)
                state.recommender, metrics = loop.run_epoch(
                    self._plan_recommender_epoch(plan, state.current, tables, rng),
                    state.recommender,
                    lambda train_state: dataclasses.replace(state, recommender=train_state),
                    advance,
                )
                loop.advance_epoch()
                if loop.earlier_ids:
                    metrics["earlier_ids"] = _compute_changed_share(ids, state.ids)
                model = state.recommender.get_final_weights(plan.objective.optimizer)
                if self.validator is None:
                    self._update_best(state, model)
                elif (epochs - progress.epoch) % (self.recipe.validate_every or 1) == 0:
                    metrics |= self._validate_model(self.validator, stage, state, model, catalogue)
                loop.metrics_writer.write_epoch("recommender", progress.stage, metrics)
                loop.save_if_due(state, is_last_epoch=progress.epoch == epochs)
        if progress.epoch < epochs:
            logger.info("Stopped early: %d validations without a better NDCG@10.", stage.patience)
        return state.best

    def _attach_ids(self, ids: Int[Array, "item level"]) -> Catalogue:
        """Return `tables` with `ids`, which are indexed once for as long as epochs read them."""
        if id(ids) not in self._catalogues:
            earlier_keys = set(map(id, self.loop.earlier_ids))
            if id(ids) not in earlier_keys:  # They replace the current IDs.
                self._catalogues = {
                    key: x for key, x in self._catalogues.items() if key in earlier_keys
                }
            self._catalogues[id(ids)] = self.tables.replace_ids(ids)
        return self._catalogues[id(ids)]

    def _create_catalogue(self, stage: Stage, models: TrainedModels) -> Catalogue:
        """Add the IDs, and cache the frozen encoder's outputs if a loss may read them."""
        catalogue, inputs = self._attach_ids(models.ids), self.tokenizer_inputs
        needs = {need for term in stage.recommender.active_losses for need in term.needs}
        tokenizer = models.tokenizer and models.tokenizer.to_module()
        if not (inputs and tokenizer and tokenizer.has_encoder and needs - {"item_head"}):
            return catalogue
        latents = tokenizer.compute_latents_in_chunks(inputs.vectors, inputs.mesh)
        return catalogue._replace(**inputs.mesh.shard_arrays({"latents": latents}))  # type: ignore[arg-type]

    def _run_tokenizer_epoch(self, spec: EpochSpec, state: _StageState) -> None:
        """Train the tokenizer for one epoch, and reassign the IDs."""
        assert state.tokenizer and self.tokenizer_inputs
        state.tokenizer, metrics = self.loop.run_epoch(
            spec,
            state.tokenizer,
            lambda train_state: dataclasses.replace(state, tokenizer=train_state),
        )
        ids, _ = assign_ids(state.tokenizer.weights, self.tokenizer_inputs)
        require(
            ids.shape == state.ids.shape,
            f"The tokenizer's ID length changed from {state.ids.shape[1]} to {ids.shape[1]}; make "
            "resolve_collisions return a constant length, or do not alternate.",
        )
        metrics["changed_ids"] = _compute_changed_share(ids, state.ids)
        self.loop.metrics_writer.write_epoch("tokenizer", self.loop.progress.stage, metrics)
        state.ids = self.loop.mesh.shard_arrays(ids)  # type: ignore[assignment]

    def _update_best(self, state: _StageState, model: Weights[SequenceModel]) -> None:
        tokenizer, model = self.loop.mesh.shard_arrays(
            copy_arrays((state.current.tokenizer, model))
        )
        state.best = TrainedModels(tokenizer, state.ids, model)

    def _validate_model(
        self,
        validator: Validator,
        stage: Stage,
        state: _StageState,
        model: Weights[SequenceModel],
        catalogue: Catalogue,
    ) -> dict[str, float]:
        release_memory()  # Otherwise search's temporaries would add to those of the steps.
        result, progress = validator.score_model(model, catalogue), self.loop.progress
        result = ValidationResult(*run_on_leader(lambda: result))
        metrics = result.metrics
        progress.stale_validations += 1
        if metrics["ndcg@10"] > progress.best_score * (1 + stage.min_improvement):
            progress.stale_validations = 0
        if metrics["ndcg@10"] > progress.best_score:
            progress.best_score = metrics["ndcg@10"]
            progress.best_mixers = result.mixers
            progress.best_exclude_seen = result.exclude_seen
            self._update_best(state, model)
        return {f"valid_{name}": value for name, value in metrics.items()}
