"""Trains a run's next version from the one that it serves."""

import ast
import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from soda_jax.config.gin_loader import load_stored_recipe
from soda_jax.config.recipe import Recipe
from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.io.filesystem import remove_path
from soda_jax.io.manifests import wrap_read_errors
from soda_jax.io.object_store import CHECKPOINT_DIRECTORY
from soda_jax.retrieval.mixer import Mixer
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.event_log import save_event_log
from soda_jax.runs.item_tables import ItemTables, RunItems, save_item_tables, save_items
from soda_jax.runs.model_files import load_rescorer, save_models
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.mesh import Mesh
from soda_jax.training.loop import open_training_loop
from soda_jax.training.trainer import TrainedModels, Trainer
from soda_jax.workflows.new_items import read_content_source
from soda_jax.workflows.refit import plan_update
from soda_jax.workflows.scorer_stage import create_scorer_fitter
from soda_jax.workflows.tokenizer_stage import create_tokenizer_inputs


class VersionInputs(NamedTuple):
    version: int
    previous: RunDirectory
    recipe: Recipe
    dataset: Dataset
    """All events and items, the new ones included."""
    new_mask: Bool[np.ndarray, " event"]
    tables: ItemTables
    models: TrainedModels


def load_run_recipe(root: RunDirectory) -> Recipe:
    """Return the recipe of a run, with the batch size and epochs that it resolved to."""
    with wrap_read_errors(root.path, "train"):
        recipe, settings = (
            load_stored_recipe(root.path / "config.gin"),
            root.read_manifest().settings,
        )
        sizes = {x: ast.literal_eval(settings[f"Recipe.{x}"]) for x in ("batch_size", "epochs")}
    return dataclasses.replace(recipe, **sizes)


def train_version(
    directory: RunDirectory, inputs: VersionInputs, mixers: tuple[Mixer, ...]
) -> None:
    """Write a finished run with `mixers`, or without any with the previous version's."""
    version, previous, recipe, dataset, new_mask, tables, models = inputs
    mesh, config = Mesh.create(), models.model.to_module().backbone.config
    manifest = dataclasses.replace(
        previous.read_manifest(),
        finished=False,
        data="",
        data_fingerprint=dataset.fingerprint,
        counts=dataset.counts,
        holds_out=False,
        event_types=list(dataset.event_types),
        end_time=dataset.log.find_end_time(),
        content=read_content_source(previous),
        changed=False,
        version=version,
        serving_version=0,
        updates=[],
    )
    directory.write_manifest(manifest)
    save_event_log(directory, dataset)
    save_item_tables(directory, tables)
    catalogue = mesh.shard_arrays(tables.create_catalogue(with_content=config.scores_by_content))

    models = mesh.shard_arrays(models)
    if plan := plan_update(recipe, dataset, new_mask, version):
        recipe, examples = plan
        assert recipe.batch_size is not None
        batches = TrainingBatches(
            dataset.log, config.max_history, recipe.batch_size, config.one_pass, examples=examples
        )
        tokenizer_inputs = create_tokenizer_inputs(dataset, recipe, tables, mesh)
        with open_training_loop(directory, recipe.seed, mesh) as loop:
            trainer = Trainer(recipe, batches, catalogue, tokenizer_inputs, None, loop)
            models = trainer.run_stages(models)
        remove_path(directory.path / CHECKPOINT_DIRECTORY)

    if rescorer := load_rescorer(previous):
        fitter = create_scorer_fitter(directory, dataset, rescorer.scorers, tables, mesh, False)
        refitted = fitter.fit_rescorer(models.model, catalogue.replace_ids(models.ids))
        assert refitted is not None
        rescorer = dataclasses.replace(refitted, mixers=mixers or rescorer.mixers)
    tokenizer, ids, model = copy_to_host(models)
    save_items(directory, RunItems(Strings(dataset.item_ids), Strings(dataset.titles), ids))
    save_models(directory, tokenizer, model, rescorer, manifest.exclude_seen)
