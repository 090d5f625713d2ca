"""A directory of runs named by their recipes, which any number of processes can fill together."""

import collections
import functools
import hashlib
import logging
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import jax

from soda_jax.config.digest import compute_digest
from soda_jax.config.recipe import Recipe
from soda_jax.config.sizing import resolve_auto_settings
from soda_jax.data.dataset import Dataset
from soda_jax.errors import get_first_line
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.io.locks import acquire_lock
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.metrics_log import SELECTION_METRIC, read_best_validation
from soda_jax.runs.migrations import EarlierSweepRuns
from soda_jax.training.metrics_writer import MetricsCallback
from soda_jax.training.trials import TrialScheduler
from soda_jax.workflows.train import train

logger = logging.getLogger(__name__)


class TrialPruned(Exception):
    """Raised by a metrics callback to stop a run."""


class TrialOutcome(NamedTuple):
    status: Literal["finished", "pruned", "failed", "busy"]
    """"busy" means that another process is training one of the runs."""
    runs: tuple[Path, ...] = ()
    scores: tuple[float, ...] = ()
    """Each run's best validation NDCG@10."""
    error: str | None = None


class RunStore:
    def __init__(self, directory: Path, data: Path):
        self.directory, self.data = directory, data
        self._dataset = Dataset.load(data)
        self.fingerprint = self._dataset.fingerprint
        self._earlier_runs = EarlierSweepRuns(directory / "runs", self.fingerprint)
        self._errors: dict[Path, str] = {}
        self._scheduler = TrialScheduler(len(self._dataset.events))

    def get_validation_set(self, max_targets: int | None = None) -> HeldOutSet:
        return HeldOutSet.from_dataset(self._dataset, "valid", max_targets)

    def count_epochs(self, recipe: Recipe) -> int:
        return resolve_auto_settings(recipe, self._dataset).epochs or 0

    def get_run_path(self, recipe: Recipe) -> Path:
        """Name a run by its data, all its settings, its users' code and its initial weights."""
        recipe, runs = resolve_auto_settings(recipe, self._dataset), self.directory / "runs"
        weights_digest = None
        if recipe.initial_weights:
            with Path(recipe.initial_weights).open("rb") as file:
                weights_digest = hashlib.file_digest(file, "sha256").hexdigest()
        earlier_run = self._earlier_runs.find_run(recipe)
        return earlier_run or runs / compute_digest(self.fingerprint, recipe, weights_digest)

    def train_recipes(
        self, recipes: Sequence[Recipe], blocking: bool, callback: MetricsCallback | None = None
    ) -> TrialOutcome:
        """Train or resume a trial's unfinished runs. `callback` can prune it during the first."""
        runs = tuple(map(self.get_run_path, recipes))
        if callback:
            try:
                self._train_run(recipes[0], runs[0], blocking, callback)
            except TrialPruned:
                return TrialOutcome("pruned", runs[:1], _read_scores(runs[:1]))
        if runs[0] not in self._errors:
            self.train_available({f"seed {recipe.seed}": recipe for recipe in recipes})
        for recipe, run in zip(recipes, runs, strict=True):
            if blocking:
                self._train_run(recipe, run, blocking)
            if run in self._errors:
                return TrialOutcome("failed", runs, error=self._errors[run])
        if not all(RunDirectory(run).is_finished() for run in runs):
            return TrialOutcome("busy", runs)
        return TrialOutcome("finished", runs, _read_scores(runs))

    def train_available(self, recipes: Mapping[str, Recipe]) -> None:
        """Train the named runs that no other process holds, in stacks where they allow it."""
        groups = collections.defaultdict(list)
        # Runs of one seed share their batches, and often their tokenizer.
        for name, recipe in sorted(recipes.items(), key=lambda entry: entry[1].seed):
            run = self.get_run_path(recipe)
            if self._is_pending(run):
                train_run = functools.partial(self._train_run, recipe, run, blocking=False)
                groups[_get_static_settings(recipe)].append((name, train_run))
        for functions in groups.values():
            if len(functions) > 1:
                self._scheduler.run_trials(functions)
            else:  # Outside the scheduler, a run compiles its stages ahead.
                ((_, train_run),) = functions
                train_run()

    def _is_pending(self, run: Path) -> bool:
        return run not in self._errors and not RunDirectory(run).is_finished()

    def _train_run(
        self, recipe: Recipe, run: Path, blocking: bool, callback: MetricsCallback | None = None
    ) -> None:
        with acquire_lock(run.with_suffix(".lock"), blocking) as is_acquired:
            if not (is_acquired and self._is_pending(run)):
                return
            try:
                train(
                    self.data,
                    run,
                    recipe,
                    refit=False,
                    cache_directory=self.directory / "shared",
                    metrics_callback=callback,
                )
            except TrialPruned:
                raise
            except Exception as error:  # The other trials can still run.
                self._errors[run] = get_first_line(error)
                logger.warning("%s failed: %s.", run, self._errors[run])


def _get_static_settings(recipe: Recipe) -> Hashable:
    """Return the settings that determine the shapes and the code of a recipe's steps."""
    phases = [(phase.active_losses, phase.optimizer) for phase in recipe.active_phases]
    sizes = recipe.vectors.dim, recipe.batch_size, recipe.microbatches, recipe.most_steps
    models = recipe.tokenizer, recipe.generator, recipe.ids, recipe.shrink_ids
    return jax.tree.structure(phases), sizes, models, repr(recipe.mesh)


def _read_scores(runs: Sequence[Path]) -> tuple[float, ...]:
    return tuple(read_best_validation(run)[SELECTION_METRIC] for run in runs)
