"""The commands that train or compare several runs."""

import re
from pathlib import Path

from soda_jax.cli import printing
from soda_jax.cli.arguments import split_directories
from soda_jax.cli.startup import initialize_jax
from soda_jax.errors import require
from soda_jax.io.object_store import is_remote
lazy from soda_jax.cli.grids import read_search_space
lazy from soda_jax.config.gin_loader import resolve_recipe
lazy from soda_jax.workflows.cold_start import run_cold_start as measure_cold_start
lazy from soda_jax.workflows.compare import compare
lazy from soda_jax.workflows.optuna_search import OptunaSearch, Range
lazy from soda_jax.workflows.sweep import (
    RecipeFactory,
    expand_grid,
    is_sweep,
    open_sweep,
    read_best_runs,
    run_trials,
    write_results,
)


def _require_local_directory(flag: str, directory: str) -> None:
    require(
        not is_remote(directory),
        f"{flag} {directory} is in a bucket, but experiments need file locks; "
        "use a local or shared file system.",
    )


def run_sweep(
    data: str,
    out: str,
    gin_file: list[str],
    overrides: list[str],
    grid: list[str],
    trials: int | None,
    seeds: int,
    json: bool,
) -> None:
    _require_local_directory("--data", data)
    _require_local_directory("--out", out)
    space = read_search_space(grid)
    factory = RecipeFactory(gin_file, overrides, seeds)
    choices = {name: values for name, values in space.items() if not isinstance(values, Range)}
    require(
        trials is not None or choices == space,
        "A range in --grid cannot be enumerated; add --trials N to sample from it.",
    )
    require(
        trials is None or (trials > 0 and space),
        f"--trials is {trials}; it requires a --grid and a value of 1 or more.",
    )
    initialize_jax()
    store = open_sweep(Path(out), Path(data))
    if trials:
        results = write_results(store, OptunaSearch(store, space, factory).run_trials(trials))
    else:
        results = write_results(store, run_trials(store, expand_grid(choices), factory))
    require(results["best"], f"No trial finished; first error: {results['trials'][0]['error']}.")
    printing.print_results(results, json, lambda results: printing.print_sweep(results, out))


def _parse_run_groups(entries: list[str]) -> dict[str, list]:
    """Group the entries of `--runs` by name. An entry without `NAME=` is named by its path."""
    groups: dict[str, list] = {}
    for entry in dict.fromkeys(entries):
        match = None if Path(entry).exists() else re.fullmatch(r"([^=/]+)=(.+)", entry)
        name, path = match.groups() if match else (entry, entry)
        runs = read_best_runs(Path(path)) if is_sweep(Path(path)) else [path]
        groups.setdefault(name, []).extend(runs)
    return groups


def run_compare(
    runs: list[str], split: str, data: str | None, exclude_seen: bool, out: str | None, json: bool
) -> None:
    groups = _parse_run_groups(runs)
    initialize_jax()
    results = compare(groups, split, split_directories(data), exclude_seen, out)
    printing.print_results(results, json, printing.print_comparison)


def run_cold_start(
    data: str, out: str, gin_file: list[str], overrides: list[str], json: bool
) -> None:
    _require_local_directory("--out", out)
    initialize_jax()
    results = measure_cold_start(data, out, resolve_recipe(gin_file, overrides))
    printing.print_results(results, json, printing.print_cold_start)
