"""Trains a recipe into a run directory, or resumes the run that is there."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from soda_jax.config.gin_writer import format_recipe, pin_settings
from soda_jax.config.recipe import Recipe
from soda_jax.config.schedule import Distillation
from soda_jax.config.sizing import resolve_sizes, resolve_tokenizer
from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences
from soda_jax.data.strings import Strings
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.embeddings.content import check_text_settings
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.io.filesystem import PathLike
from soda_jax.io.object_store import is_remote
from soda_jax.retrieval.mixer import Mixer, MixerRecord
from soda_jax.retrieval.rescoring import Rescorer
from soda_jax.runs.directory import REFIT_DIRECTORY, RunDirectory, lock_run_directory
from soda_jax.runs.event_log import save_event_log
from soda_jax.runs.item_tables import (
    ItemTables,
    RunItems,
    load_item_tables,
    save_item_tables,
    save_items,
)
from soda_jax.runs.manifest import RunManifest
from soda_jax.runs.model_files import load_model, save_models
from soda_jax.runtime.allocator import release_memory
from soda_jax.runtime.cluster import is_leader, run_on_leader
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.mesh import Mesh
from soda_jax.training.checkpoints import TrainingProgress
from soda_jax.training.initialization import check_configs_are_storable
from soda_jax.training.loop import open_training_loop
from soda_jax.training.metrics_writer import MetricsCallback
from soda_jax.training.trainer import TrainedModels, Trainer
from soda_jax.training.validation import Validator
from soda_jax.workflows.distillation import (
    Labeler,
    create_labeler,
    load_distillation_data,
    resolve_teacher,
)
from soda_jax.workflows.model_stage import add_model, load_models
from soda_jax.workflows.refit import plan_fine_tuning, plan_retraining
from soda_jax.workflows.resuming import agree_on_sizes, check_resumable
from soda_jax.workflows.scorer_stage import ScorerFitter, create_scorer_fitter
from soda_jax.workflows.stage_cache import StageCache
from soda_jax.workflows.tokenizer_stage import (
    assign_and_report_ids,
    create_atomic_ids,
    create_tokenizer_inputs,
    train_tokenizer,
)
from soda_jax.workflows.vector_stage import compute_item_tables, compute_raw_embeddings

logger = logging.getLogger(__name__)

_PRIVATE_CACHE_DIRECTORY = "shared"
# A run without validation excludes seen items unless more of its events than this are repeats.
_MAX_REPEAT_SHARE = 0.05


def train(
    data: PathLike,
    out: PathLike,
    recipe: Recipe,
    mesh_axes: Mapping[str, int] | None = None,
    refit: bool | None = None,
    *,
    cache_directory: PathLike | None = None,
    metrics_callback: MetricsCallback | None = None,
) -> None:
    """Train `recipe` on a prepared dataset, or resume from the latest checkpoint in `out`.

    Args:
        data: A directory that `prepare` wrote.
        out: The run directory, local or `gs://`.
        recipe: The training configuration. It is saved with the run as `config.gin`.
        mesh_axes: Axis sizes, such as `{"fsdp": -1}`, instead of `recipe.mesh`.
        refit: Whether to learn from all events afterwards. That model recommends, and is never
            scored. By default, only a recipe with a `refit_share` does, such as the default one.
        cache_directory: Runs with the same one share their SASRec and their pretrained tokenizer
            where the settings for those are equal.
        metrics_callback: Called with each line of `metrics.jsonl`. Raising stops the run.

    Raises:
        SodaError: If `out` holds a run with other data or settings, another process is writing to
            it, the recipe does not suit the data, or training diverges.
    """
    mesh, dataset = Mesh.create(mesh_axes or recipe.mesh), Dataset.load(data, verify=is_leader())
    location = str(data if is_remote(data) else Path(data).resolve())
    cache = StageCache(Path(cache_directory), dataset.fingerprint) if cache_directory else None
    with lock_run_directory(out) as directory:
        job = _Job(directory, dataset, location, mesh, cache, metrics_callback)
        recipe = _train_run(job, recipe)
        if not cache_directory:  # Otherwise every run of a sweep would have a copy.
            run_on_leader(directory.claim_bucket)
            directory.write_on_leader(lambda: save_event_log(directory, dataset))
        if recipe.refit_share if refit is None else refit:
            _refit_run(job, recipe)


@dataclasses.dataclass(frozen=True)
class _Job:
    directory: RunDirectory
    dataset: Dataset
    data_location: str
    mesh: Mesh
    cache: StageCache | None = None
    metrics_callback: MetricsCallback | None = None
    parent: RunDirectory | None = None
    """For a refit, the run whose choices on validation it inherits."""
    fine_tuning_batches: TrainingBatches | None = None
    """With these, a refit continues from the vectors, IDs and weights of `parent`."""


def _train_run(job: _Job, recipe: Recipe) -> Recipe:
    """Return the recipe with its sizes resolved."""
    directory, dataset, mesh = job.directory, job.dataset, job.mesh
    sized, sizes = resolve_sizes(recipe, dataset, functools.partial(agree_on_sizes, directory))
    gin_text = pin_settings(format_recipe(recipe), recipe, sizes)
    manifest = RunManifest.from_recipe(sized, dataset)

    # Whatever can be rejected is rejected before anything is written.
    recipe = resolve_tokenizer(sized, dataset)
    check_text_settings(dataset, recipe.vectors)
    check_configs_are_storable(recipe)
    batches = job.fine_tuning_batches or _create_batches(dataset.training, recipe)
    start = job.parent if job.fine_tuning_batches else None
    is_resuming = run_on_leader(lambda: check_resumable(directory, manifest))
    if is_resuming and run_on_leader(directory.is_finished):
        logger.info("%s has finished training already.", directory)
        return sized
    configs = dict.fromkeys(filter(None, (stage.distillation for stage in recipe.active_stages)))
    # A run that resumes has stored what it needs of its teachers.
    for config in () if is_resuming else configs:
        resolve_teacher(config, dataset, recipe.seed)
    _start_run(job, None if is_resuming else manifest, gin_text)

    # 1. Vectors.
    if not is_resuming and start:
        _copy_item_tables(job, start)
    elif not is_resuming:
        _save_item_tables(job, recipe, batches.example_count)
    tables: ItemTables = load_item_tables(directory)
    fitter = create_scorer_fitter(directory, dataset, recipe.scorers, tables, mesh, is_resuming)
    host_catalogue = tables.create_catalogue(with_content=recipe.generator.scores_by_content)
    catalogue = mesh.shard_arrays(host_catalogue)
    validator = _create_validator(job, recipe, fitter)
    distilled_batches = {
        config: _create_distilled_batches(job, recipe, index, config, is_resuming)
        for index, config in enumerate(configs)
    }

    with open_training_loop(directory, recipe.seed, mesh, job.metrics_callback) as loop:
        # 2. Tokenizer.
        inputs = create_tokenizer_inputs(dataset, recipe, tables, mesh)
        trainer = Trainer(recipe, batches, catalogue, inputs, validator, loop, distilled_batches)
        if start:
            models = mesh.shard_arrays(load_models(start))
        elif inputs:
            tokenized = train_tokenizer(recipe, inputs, catalogue, loop, job.cache)
            models = add_model(trainer, tokenized, host_catalogue)
        else:
            models = add_model(
                trainer, create_atomic_ids(len(dataset.item_ids), mesh), host_catalogue
            )

        # 3. Backbone.
        best: TrainedModels = trainer.run_stages(models)
        if inputs and best.tokenizer and recipe.alternates:
            assign_and_report_ids("Final tokenizer", best.tokenizer, inputs, loop)

    # 4. Scorers.
    rescorer: Rescorer | None = fitter.fit_rescorer(best.model, catalogue.replace_ids(best.ids))
    mixers, exclude_seen = _get_validated_choices(job, loop.progress)
    if rescorer and mixers:
        rescorer = dataclasses.replace(rescorer, mixers=tuple(map(Mixer.from_json, mixers)))

    # 5. Export.
    _export_run(job, copy_to_host(best), rescorer, exclude_seen)
    return sized


def _create_batches(log: Sequences, recipe: Recipe, **options: Any) -> TrainingBatches:
    assert recipe.batch_size is not None
    config = recipe.generator
    return TrainingBatches(
        log,
        config.max_history,
        recipe.batch_size,
        config.one_pass,
        recipe.most_steps,
        **options,
    )


def _create_distilled_batches(
    job: _Job, recipe: Recipe, index: int, config: Distillation, is_resuming: bool
) -> TrainingBatches:
    def get_labeler() -> Labeler:
        # A refit has no validation targets to fit a teacher's mixers on, so it uses its parent's.
        dataset = dataclasses.replace(job.dataset, holds_out=True)
        owner = (
            dataclasses.replace(job, directory=job.parent, dataset=dataset) if job.parent else job
        )
        teacher = resolve_teacher(config, dataset, recipe.seed)
        if isinstance(teacher, Recipe):
            logger.info("The teacher, %s, trains first.", config.teacher)
            teacher = _train_nested_run(owner, "teacher", teacher)
        return create_labeler(teacher, config.candidates, job.mesh)

    log, soft_targets = load_distillation_data(
        job.directory, index, config, job.dataset.training, recipe.seed, get_labeler, is_resuming
    )
    return _create_batches(log, recipe, soft_targets=soft_targets)


def _create_validator(job: _Job, recipe: Recipe, fitter: ScorerFitter) -> Validator | None:
    if not recipe.validation_users:
        return None
    held_out = HeldOutSet.from_dataset(job.dataset, "valid", recipe.validation_users)
    if not held_out.target_count:
        logger.info("The validation split has no targets, so the run keeps its last epoch.")
        return None
    recount = fitter.fit_recount(job.dataset, held_out)
    return Validator(
        held_out, recipe.beam, job.mesh, fitter.fit_rescorer, recipe.mixer_width, recount
    )


def _get_validated_choices(job: _Job, progress: TrainingProgress) -> tuple[list[MixerRecord], bool]:
    """Return the mixers, if any were fitted, and whether to exclude seen items."""
    if job.parent:
        manifest = job.parent.read_manifest()
        return manifest.mixers, manifest.exclude_seen
    exclude_seen = progress.best_exclude_seen
    if exclude_seen is None:
        log = job.dataset.training.drop_negative_feedback()
        repeat_share = 1 - len(log.find_distinct_pairs()[0]) / len(log.events)
        exclude_seen = repeat_share <= _MAX_REPEAT_SHARE
    return progress.best_mixers or [], exclude_seen


def _start_run(job: _Job, new_manifest: RunManifest | None, gin_text: str) -> None:
    def write_run_files() -> None:
        job.directory.claim_bucket()
        manifest = new_manifest or job.directory.read_manifest()
        job.directory.write_manifest(dataclasses.replace(manifest, data=job.data_location))
        job.directory.write_text("config.gin", gin_text)

    job.directory.write_on_leader(write_run_files)


def _save_item_tables(job: _Job, recipe: Recipe, example_count: int) -> None:
    dataset, sasrec_recipe = (
        job.dataset,
        recipe.collaborative.create_recipe(example_count, recipe.seed),
    )
    raw = compute_raw_embeddings(
        dataset, recipe, job.mesh, lambda: _train_sasrec(job, sasrec_recipe), job.parent
    )
    job.directory.write_on_leader(
        lambda: save_item_tables(job.directory, compute_item_tables(dataset, recipe, raw))
    )
    release_memory()


def _copy_item_tables(job: _Job, source: RunDirectory) -> None:
    def save_tables() -> None:
        log, item_count = job.dataset.training, len(job.dataset.item_ids)
        save_item_tables(job.directory, load_item_tables(source).replace_counts(log, item_count))

    job.directory.write_on_leader(save_tables)


def _train_nested_run(job: _Job, kind: str, recipe: Recipe) -> RunDirectory:
    """Train or resume a run in the cache, or without one inside the job's run."""
    private_directory = job.directory.get_subdirectory(_PRIVATE_CACHE_DIRECTORY)
    cache = job.cache or StageCache(private_directory.path, job.dataset.fingerprint)
    with cache.lock_entry(kind, recipe) as path:
        directory = (
            RunDirectory(path) if job.cache else private_directory.get_subdirectory(path.name)
        )
        _train_run(_Job(directory, job.dataset, job.data_location, job.mesh), recipe)
    return directory


def _train_sasrec(job: _Job, recipe: Recipe) -> Float[np.ndarray, "item width"]:
    logger.info("Collaborative vectors come from a SASRec on the training events.")
    arrays = load_model(_train_nested_run(job, "sasrec", recipe)).arrays
    return np.asarray(arrays["backbone.embedding"])[: len(job.dataset.item_ids)]


def _export_run(
    job: _Job, best: TrainedModels, rescorer: Rescorer | None, exclude_seen: bool
) -> None:
    def write_run_files() -> None:
        item_ids, titles = Strings(job.dataset.item_ids), Strings(job.dataset.titles)
        save_items(job.directory, RunItems(item_ids, titles, np.asarray(best.ids)))
        save_models(job.directory, best.tokenizer, best.model, rescorer, exclude_seen)

    job.directory.write_on_leader(write_run_files)


def _refit_run(job: _Job, recipe: Recipe) -> None:
    logger.info("Refitting on all events.")
    dataset, batches = dataclasses.replace(job.dataset, holds_out=False), None
    if recipe.budget_minutes or not recipe.refit_share:
        recipe = plan_retraining(recipe, job.directory)
    if recipe.refit_share:
        rows_per_batch = _create_batches(job.dataset.training, recipe).rows_per_batch
        recipe, examples = plan_fine_tuning(recipe, job.dataset)
        batches = _create_batches(
            dataset.training, recipe, rows_per_batch=rows_per_batch, examples=examples
        )
    directory = job.directory.get_subdirectory(REFIT_DIRECTORY)
    refit_job = _Job(
        directory, dataset, job.data_location, job.mesh, None, None, job.directory, batches
    )
    _train_run(refit_job, recipe)
