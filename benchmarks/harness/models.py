"""Untrained models, for timings that do not depend on the weights."""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from soda_jax.config.gin_loader import load_recipe
from soda_jax.config.sizing import resolve_auto_settings, resolve_tokenizer
from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences
from soda_jax.data.training_batches import TrainingBatches, find_examples, get_prefixes
from soda_jax.errors import SodaError
from soda_jax.models.catalogue import CatalogueSizes
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.assignment import assign_ids, mutate_tokenizer
from soda_jax.training.checkpoint_policy import CheckpointPolicy
from soda_jax.training.epoch import CallSizer, EpochJob, StepInputs, run_job
from soda_jax.training.initialization import create_model, create_tokenizer
from soda_jax.training.steps import Objective, create_train_state, run_recommender_step
from soda_jax.workflows.tokenizer_stage import create_tokenizer_inputs
from soda_jax.workflows.vector_stage import compute_item_tables, compute_raw_embeddings

BEAM = 30


def _reject_sasrec() -> NoReturn:
    raise SodaError("This benchmark trains no SASRec; prepare the data with --items or --vectors.")


class UntrainedModel:
    """A recipe's initial weights, with k-means codebooks and the IDs that they assign."""

    def __init__(self, dataset: Dataset, mesh: Mesh, *gin_files: str):
        recipe = resolve_auto_settings(load_recipe(*gin_files), dataset)
        recipe = resolve_tokenizer(recipe, dataset)
        raw_embeddings = compute_raw_embeddings(dataset, recipe, mesh, _reject_sasrec)
        tables = compute_item_tables(dataset, recipe, raw_embeddings)
        inputs = create_tokenizer_inputs(dataset, recipe, tables, mesh)
        assert inputs and recipe.batch_size
        item_count, vector_dim = inputs.vectors.shape

        self.recipe, self.mesh, self.batch_size = recipe, mesh, recipe.batch_size
        self.tokenizer = mutate_tokenizer(
            create_tokenizer(recipe, vector_dim),
            lambda module: module.fit(inputs, jax.random.key(0)),
            mesh,
        )
        tokenizer, self.ids = self.tokenizer.to_module(), assign_ids(self.tokenizer, inputs).ids
        latents: Any = None
        if tokenizer.has_encoder:
            latents = tokenizer.compute_latents_in_chunks(inputs.vectors, mesh)
        catalogue = tables.create_catalogue(self.ids, recipe.generator.scores_by_content)
        self.catalogue = mesh.shard_arrays(catalogue._replace(latents=latents))

        id_length, codebook_size = self.ids.shape[1], recipe.tokenizer.codebook_size
        content_dim = 0 if catalogue.content is None else catalogue.content.shape[1]
        sizes = CatalogueSizes(item_count, id_length, codebook_size, vector_dim, content_dim)
        model = create_model(recipe, sizes, tokenizer.latent_dim, catalogue)
        self.model = mesh.shard_arrays(model)
        config = recipe.generator
        self.batches = TrainingBatches(
            dataset.training, config.max_history, self.batch_size, config.one_pass
        )
        self.targets_per_step = self.batches.example_count / self.batches.step_count

    def create_training_job(self, step_count: int) -> Callable[[], None]:
        """Return a function that runs `step_count` steps: packing, dropout, gradients, update."""
        mesh, phase = self.mesh, self.recipe.stages[0].recommender
        objective = Objective.from_phase(phase, 1, self.recipe.dropout)
        state = mesh.shard_arrays(create_train_state(self.model, objective.optimizer))
        inputs = StepInputs(self.tokenizer, self.catalogue, objective)
        plan = self.batches.plan_epoch(np.random.default_rng(0))
        policy, sizer = CheckpointPolicy(threading.Event()), CallSizer()
        policy.interval_seconds = math.inf

        def run_training_steps() -> None:
            nonlocal state
            for start in range(0, step_count, plan.step_count):
                part = dataclasses.replace(
                    plan, step_count=min(step_count - start, plan.step_count)
                )
                job = EpochJob(run_recommender_step, state, inputs, part, mesh, policy, sizer)
                state = run_job(job).state

        return run_training_steps

    def create_searcher(self) -> Searcher:
        return Searcher(self.model, self.catalogue, self.mesh)


def sample_training_examples(
    dataset: Dataset, max_history: int, example_count: int
) -> tuple[Sequences, np.ndarray]:
    """Return random histories of the training split and their targets, as a peer's batch."""
    log = dataset.training
    examples = find_examples(log)
    sample = examples.select(
        np.random.default_rng(0).permutation(len(examples.users))[:example_count]
    )
    targets = log.events[log.starts[sample.users] + sample.positions]
    return get_prefixes(log, sample, max_history), targets
