"""The commands that train one run."""

import logging
import resource
import sys
import time
from json import dumps
from pathlib import Path
from typing import Any

lazy import numpy as np

from soda_jax.cli import printing
from soda_jax.cli.item_commands import run_prepare
from soda_jax.cli.startup import initialize_jax
from soda_jax.errors import require
from soda_jax.runtime.progress import format_duration
lazy from soda_jax.config.gin_loader import resolve_recipe
lazy from soda_jax.config.recipe import Recipe
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.data.synthetic import generate_synthetic_dataset
lazy from soda_jax.evaluation.evaluate import evaluate
lazy from soda_jax.evaluation.held_out import TooFewTargetsError
lazy from soda_jax.inference.recommender import Recommender
lazy from soda_jax.runs.directory import lock_run_directory
lazy from soda_jax.runtime.cluster import run_on_leader
lazy from soda_jax.workflows.fit import get_default_data_directory, wrap_data_conflict
lazy from soda_jax.workflows.train import train

_SAMPLE_USER_COUNT = 3
_SAMPLE_ITEM_COUNT = 5

_logger = logging.getLogger(__name__)


def _load_recipe(gin_files: list[str], overrides: list[str], minutes: float | None) -> Recipe:
    if minutes is None:
        return resolve_recipe(gin_files, overrides)
    require(minutes > 0, f"--budget_minutes is {minutes}; set it above 0.")
    return resolve_recipe(gin_files, [*overrides, f"Recipe.budget_minutes={minutes}"])


def run_train(
    data: str,
    out: str,
    gin_file: list[str],
    overrides: list[str],
    budget_minutes: float | None,
    refit: bool | None,
) -> None:
    recipe = _load_recipe(gin_file, overrides, budget_minutes)
    initialize_jax(multi_host=True)
    train(data, out, recipe, refit=refit)


def run_pipeline(
    interactions: str | None,
    data: str | None,
    out: str | None,
    gin_file: list[str],
    overrides: list[str],
    budget_minutes: float | None,
    refit: bool | None,
    **source_flags: Any,
) -> None:
    start_time = time.monotonic()
    require(not (interactions and data), "Pass --interactions or --data, not both.")
    for flag, value in source_flags.items():
        require(interactions or value is None, f"--{flag} requires --interactions.")
    # Invalid settings are rejected before the data is read.
    recipe = _load_recipe(gin_file, overrides, budget_minutes)
    initialize_jax(multi_host=True)

    run = out or _get_default_run_directory(interactions or data)
    data_directory = data or get_default_data_directory(run)

    def prepare_data() -> None:
        with wrap_data_conflict(run):
            if interactions:
                run_prepare(interactions, **source_flags, out=data_directory, json=False)
            else:
                _write_synthetic_dataset(data_directory)

    if not data:
        run_on_leader(prepare_data)
    train(data_directory, run, recipe, refit=refit)

    recommender = Recommender(run, mesh_axes=recipe.mesh)
    try:
        metrics = evaluate(recommender, "test", data_directory)
    except TooFewTargetsError as error:
        _logger.warning("%s", error)
    else:
        _save_test_metrics(run, metrics)
        printing.print_metrics(metrics)
    _print_sample_recommendations(recommender, data_directory)
    elapsed = format_duration(time.monotonic() - start_time)
    peak_gigabytes = _get_peak_memory_bytes() / 1e9
    print(f"Done in {elapsed} with {peak_gigabytes:.1f} GB at peak. The run is in {run}.")


def _get_default_run_directory(source: str | None) -> str:
    name = Path(source).name.split(".")[0].replace(":", "-") if source else "shop"
    return f"runs/{name}"


def _get_peak_memory_bytes() -> int:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _write_synthetic_dataset(directory: str) -> None:
    dataset = generate_synthetic_dataset()
    dataset.save(directory)
    print(f"Generated a shop with {printing.format_counts(dataset)} in {directory}.", flush=True)


def _save_test_metrics(run: str, metrics: dict[str, Any]) -> None:
    text = dumps(metrics, indent=2) + "\n"
    with lock_run_directory(run) as run_directory:
        run_on_leader(run_directory.claim_bucket)
        run_directory.write_on_leader(lambda: run_directory.write_text("test_metrics.json", text))


def _print_sample_recommendations(recommender: Recommender, data_directory: str) -> None:
    dataset = Dataset.load(data_directory, verify=False)
    user_indices = np.random.default_rng(0).permutation(len(dataset.user_ids))[:_SAMPLE_USER_COUNT]
    user_ids = [dataset.user_ids[index] for index in user_indices.tolist()]
    histories = [recommender.get_history(user) for user in user_ids]
    results = recommender.recommend(histories, _SAMPLE_ITEM_COUNT, users=user_ids)
    for history, recommendations in zip(histories, results, strict=True):
        printing.print_recommendations(history.items, recommendations, recommender.titles)
