"""Trains a recipe under many settings, and selects among them on validation."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from soda_jax.config.gin_loader import InactiveSettingError, resolve_recipe
from soda_jax.config.recipe import Recipe
from soda_jax.errors import require
from soda_jax.evaluation.statistics import estimate_mean
from soda_jax.io.filesystem import is_empty_or_missing
from soda_jax.io.manifests import read_manifest, write_manifest
from soda_jax.runs.directory import RunDirectory
from soda_jax.workflows.run_store import RunStore, TrialOutcome

logger = logging.getLogger(__name__)

_MANIFEST_FILE = "sweep.json"

type Settings = Mapping[str, str]
"""Values by name, in gin's syntax."""


class Trial(NamedTuple):
    settings: Settings
    outcome: TrialOutcome


@dataclasses.dataclass(frozen=True)
class RecipeFactory:
    """Creates a trial's recipes, with consecutive seeds from the configured one."""

    gin_files: Sequence[str]
    overrides: Sequence[str] = ()
    seed_count: int = 1

    def __post_init__(self) -> None:
        require(self.seed_count > 0, f"`seeds` is {self.seed_count}; expected 1 or more.")

    def _list_overrides(self, settings: Settings) -> list[str]:
        return [*self.overrides, *(f"{name}={value}" for name, value in settings.items())]

    def create_recipes(self, settings: Settings) -> list[Recipe]:
        overrides = self._list_overrides(settings)
        first = resolve_recipe(self.gin_files, overrides, allow_inactive=True)
        require(
            first.validation_users,
            "A sweep selects on the validation split; set Recipe.validation_users above 0.",
        )
        return [first] + [
            resolve_recipe(self.gin_files, [*overrides, f"SEED={seed}"], allow_inactive=True)
            for seed in range(first.seed + 1, first.seed + self.seed_count)
        ]

    def check_settings_are_active(self, trials: Iterable[Settings]) -> None:
        """Require one trial in which every setting has an effect; others may turn some off."""
        errors = []
        for settings in trials:
            try:
                resolve_recipe(self.gin_files, self._list_overrides(settings))
            except InactiveSettingError as error:
                errors.append(error)
            else:
                return
        raise errors[0]


def format_settings(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items()) or "the recipe as given"


def expand_grid(grid: Mapping[str, Sequence[Any]]) -> list[Settings]:
    combinations = itertools.product(*grid.values())
    return [dict(zip(grid, map(str, values), strict=True)) for values in combinations]


def is_sweep(directory: Path) -> bool:
    return (directory / _MANIFEST_FILE).is_file()


def open_sweep(out: Path, data: Path) -> RunStore:
    """Open or create a sweep directory, which another worker may be creating concurrently."""
    require(
        is_empty_or_missing(out) or is_sweep(out),
        f"{out} holds something that is not a sweep; choose another `out`.",
    )
    store = RunStore(out, data)
    store.get_validation_set().check_size("valid")
    if not is_sweep(out):
        write_manifest(out / _MANIFEST_FILE, {"trials": [], "best": None})
    return store


def run_trials(store: RunStore, trials: Sequence[Settings], factory: RecipeFactory) -> list[Trial]:
    """Train each trial that no other worker holds, then wait for theirs."""
    recipes = [factory.create_recipes(settings) for settings in trials]  # Rejects errors early.
    factory.check_settings_are_active(trials)
    named_recipes: dict[str, Recipe] = {}
    for index, (settings, seeds) in enumerate(zip(trials, recipes, strict=True), 1):
        logger.info("Trial %d of %d: %s", index, len(trials), format_settings(settings))
        named_recipes |= {f"trial {index}, seed {recipe.seed}": recipe for recipe in seeds}
    store.train_available(named_recipes)
    outcomes = (store.train_recipes(seeds, blocking=True) for seeds in recipes)
    return list(map(Trial, trials, outcomes, strict=True))


def select_best_trial(trials: Sequence[Trial]) -> Trial | None:
    finished = (trial for trial in trials if trial.outcome.status == "finished")
    return max(finished, key=lambda trial: float(np.mean(trial.outcome.scores)), default=None)


def write_results(store: RunStore, trials: Sequence[Trial]) -> dict[str, Any]:
    """Write and return the sweep's results. Paths are relative to its directory."""

    def serialize_trial(trial: Trial) -> dict[str, Any]:
        status, runs, scores, error = trial.outcome
        mean, margin, _ = estimate_mean(scores) if scores else (None, None, None)
        return {
            "settings": dict(trial.settings),
            "status": status,
            "valid_ndcg@10": mean,
            "margin": margin,
            "runs": [run.relative_to(store.directory).as_posix() for run in runs],
            "error": error,
        }

    best = select_best_trial(trials)
    max_targets = None
    if best:
        settings = RunDirectory(best.outcome.runs[0]).read_manifest().settings
        max_targets = int(settings["Recipe.validation_users"])
    results = {"split": "valid", **store.get_validation_set(max_targets).describe_targets()}
    results |= {
        "trials": list(map(serialize_trial, trials)),
        "best": best and serialize_trial(best),
    }
    write_manifest(store.directory / _MANIFEST_FILE, results)
    return results


def read_best_runs(directory: Path) -> list[Path]:
    """Return the runs of a sweep's best trial, one per seed."""
    best = read_manifest(directory / _MANIFEST_FILE, "sweep")["best"]
    require(
        best, f"{directory} has no finished trial; run its `soda-jax sweep` command to the end."
    )
    return [directory / run for run in best["runs"]]
