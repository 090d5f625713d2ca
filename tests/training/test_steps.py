"""Tests of the tokenizer step and the recommender step, alone and in alternation."""

import dataclasses
import itertools
import types

import builders
import jax
import numpy as np
import optax
import oracles
import pytest
from builders import ITEM_COUNT, MAX_HISTORY, build_epoch

from soda_jax.config.recipe import Recipe
from soda_jax.config.schedule import Phase, Stage
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.objectives.soda import Soda
from soda_jax.objectives.tiger import NextItem, Reconstruction
from soda_jax.optimizers.adamw import AdamW
from soda_jax.runs.directory import RunDirectory
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.tokenizer import TokenizerInputs
from soda_jax.training import loop
from soda_jax.training.epoch import run_job
from soda_jax.training.steps import (
    Objective,
    create_train_state,
    run_recommender_step,
    run_tokenizer_step,
)
from soda_jax.training.trainer import TrainedModels, Trainer

BATCHES = TrainingBatches(builders.create_random_log(20, 7), MAX_HISTORY, 40, True)
BATCH = build_epoch(BATCHES)[0]
TOKENIZER, MODEL = builders.create_tokenizer(), builders.create_model("one_pass")
CATALOGUE, SODA = builders.create_catalogue(), Soda(tau=1.0, beta=1.0)


def train_model_once(losses, catalogue=CATALOGUE, optimizer=AdamW()):
    mesh = Mesh.create()
    objective = Objective.from_phase(Phase(losses, optimizer), 10, 0.1)
    arguments = create_train_state(MODEL, optimizer), TOKENIZER, catalogue, objective
    step = jit_with_sharding(run_recommender_step, mesh, donate_first=True)
    state, _ = step(*mesh.shard_arrays(arguments), mesh.shard_batch(BATCH))
    return state.weights


def find_changed_arrays(before, after):
    return {
        name
        for name, array in before.arrays.items()
        if not np.array_equal(array, after.arrays[name])
    }


@pytest.fixture(scope="module")
def alternation(tmp_path_factory):
    """Alternate twice. Record every epoch's frozen model, and its trained one before and after."""
    epochs, indexed_ids, mesh, replace_ids = [], [], Mesh.create(), Catalogue.replace_ids

    def record_ids(catalogue, ids):
        indexed_ids.append(ids)
        return replace_ids(catalogue, ids)

    def record_epoch(job):
        initial, frozen = jax.tree.map(np.copy, (job.state.weights, job.inputs.frozen))
        result = run_job(job)
        final = jax.tree.map(np.copy, result.state.weights)
        epochs.append(
            types.SimpleNamespace(step=job.step, frozen=frozen, initial=initial, final=final)
        )
        return result

    stage = Stage(Phase((NextItem(), SODA), AdamW()), Phase((Reconstruction(), SODA), AdamW()))
    recipe = Recipe(stages=(stage,), epochs=2, dropout=0.1)
    inputs = TokenizerInputs(CATALOGUE.vectors, np.arange(ITEM_COUNT), mesh)
    # Random codebooks would assign one first code to all items, which `assign_ids` rejects.
    codebooks = TOKENIZER.arrays["codebooks"].copy()
    codebooks[0] = oracles.apply_mlp(TOKENIZER.arrays, "encoder", CATALOGUE.vectors[:5])
    tokenizer = TOKENIZER.replace_arrays({"codebooks": codebooks})
    tables, models = mesh.shard_arrays(
        (CATALOGUE._replace(ids=None), TrainedModels(tokenizer, CATALOGUE.ids, MODEL))
    )
    directory = RunDirectory(tmp_path_factory.mktemp("alternating"))
    with (
        pytest.MonkeyPatch.context() as patch,
        loop.open_training_loop(directory, 0, mesh) as training_loop,
        builders.record_compilations() as compilations,
    ):
        patch.setattr(Catalogue, "replace_ids", record_ids)
        patch.setattr(loop, "run_job", record_epoch)
        Trainer(recipe, BATCHES, tables, inputs, None, training_loop).run_stages(models)
    assert [epoch.step for epoch in epochs] == [run_tokenizer_step, run_recommender_step] * 2
    return types.SimpleNamespace(epochs=epochs, indexed_ids=indexed_ids, compilations=compilations)


@pytest.fixture(scope="module")
def alternating_epochs(alternation):
    return alternation.epochs


def test_trainer_indexes_the_initial_ids_and_each_reassignment_once(alternation):
    assert len(alternation.indexed_ids) == 3


def test_trainer_runs_the_steps_that_it_compiled_ahead(alternation):
    assert alternation.compilations.count("jit(loop_over_steps)") == 2


def test_epoch_updates_every_array_that_its_losses_read(alternating_epochs):
    for epoch in alternating_epochs:
        assert find_changed_arrays(epoch.initial, epoch.final) == {
            name for name in epoch.initial.arrays if not name.startswith("preference_projection")
        }


def test_epoch_leaves_frozen_model_unchanged(alternating_epochs):
    # A jitted step cannot mutate its arguments, so compare with what the next epoch starts from.
    for epoch, next_epoch in itertools.pairwise(alternating_epochs):
        assert not find_changed_arrays(epoch.frozen, next_epoch.initial)


def test_epoch_reads_latest_weights_of_frozen_model(alternating_epochs):
    for epoch, next_epoch in itertools.pairwise(alternating_epochs):
        assert not find_changed_arrays(epoch.final, next_epoch.frozen)


def test_recommender_step_with_soda_alone_updates_only_history_encoder():
    model = train_model_once((NextItem(weight=0.0), SODA))
    unread_prefixes = "backbone.t5.decoder", "backbone.recency_bias", "preference_projection"
    assert find_changed_arrays(MODEL, model) == {
        name for name in MODEL.arrays if not name.startswith(unread_prefixes)
    }


def test_recommender_step_ignores_loss_before_its_start():
    model = train_model_once((NextItem(weight=0.0), SODA.replace(start=0.5)))
    assert not find_changed_arrays(MODEL, model)


def test_recommender_step_is_traced_once_for_different_ids_and_hyperparameters():
    traces = []

    class TraceCountingSoda(Soda):
        def __call__(self, forward):
            traces.append(self.name)
            return super().__call__(forward)

    first_model = train_model_once((TraceCountingSoda(),))
    second_model = train_model_once(
        (TraceCountingSoda(weight=2, tau=1, beta=3),),
        CATALOGUE._replace(ids=CATALOGUE.ids[::-1]),
        AdamW(0.1),
    )
    assert len(traces) == 1
    assert find_changed_arrays(first_model, second_model)


@pytest.mark.slow
def test_recommender_step_gradients_are_independent_of_microbatches_and_remat():
    config, heads = builders.LAYOUTS["one_pass"], MODEL.to_module().heads
    remat_config = dataclasses.replace(config, t5=dataclasses.replace(config.t5, remat=True))
    remat_model = builders.create_random_weights(
        lambda rngs: SequenceModel(remat_config.build(builders.SIZES, rngs), heads, rngs)
    )
    batch = jax.tree.map(lambda rows: rows[:6], BATCH)
    microbatch_target_counts = batch.target_mask.reshape(2, 3, -1).sum(axis=(0, 2))
    assert len(set(microbatch_target_counts)) > 1

    def compute_first_moments(model, microbatches):
        phase = Phase((NextItem(),), AdamW())
        objective = Objective.from_phase(phase, 10, 0, microbatches)
        state, _ = jax.jit(run_recommender_step)(
            create_train_state(model, AdamW()), TOKENIZER, CATALOGUE, objective, batch
        )
        return optax.tree.get(state.optimizer_state, "mu")

    actual = compute_first_moments(remat_model, 3)
    for name, expected in compute_first_moments(MODEL, 1).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-6, err_msg=name)
