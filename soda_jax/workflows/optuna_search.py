"""Lets Optuna propose and prune a sweep's trials.

The sweep's directory is the only state. A new study is built from it for each trial, so a search
resumes and splits across workers as a grid does.
"""

import importlib.util
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import optuna

from soda_jax.config.digest import compute_digest
from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.io.filesystem import write_atomically
from soda_jax.io.locks import acquire_lock
from soda_jax.io.manifests import wrap_read_errors
from soda_jax.runs.metrics_log import SELECTION_METRIC, read_validations
from soda_jax.workflows.run_store import RunStore, TrialOutcome, TrialPruned
from soda_jax.workflows.sweep import RecipeFactory, Settings, Trial, expand_grid, format_settings

logger = logging.getLogger(__name__)

_RANDOM_TRIAL_COUNT = 5
_UNPRUNED_TRIAL_COUNT = 3


class Range(NamedTuple):
    """Of integers if both bounds are; on a log scale if it spans a factor of ten."""

    low: float
    high: float


type SearchSpace = Mapping[str, Range | Sequence[str]]


def _create_distribution(values: Range | Sequence[str]) -> Any:
    distributions = optuna.distributions
    if not isinstance(values, Range):
        return distributions.CategoricalDistribution(values)
    is_integer = all(isinstance(bound, int) for bound in values)
    cls: Any = distributions.IntDistribution if is_integer else distributions.FloatDistribution
    return cls(*values, log=0 < 10 * values.low <= values.high)


def _format_proposal(proposal: Mapping[str, Any]) -> Settings:
    return {
        name: f"{value:.3g}" if isinstance(value, float) else str(value)
        for name, value in proposal.items()
    }


class OptunaSearch:
    def __init__(self, store: RunStore, space: SearchSpace, factory: RecipeFactory):
        require(
            importlib.util.find_spec("optuna"),
            "`trials` needs Optuna; in the checkout, run pip install '.[optuna]'.",
        )
        self._store, self._factory = store, factory
        self._distributions = {name: _create_distribution(values) for name, values in space.items()}
        first = {name: values[0] for name, values in space.items()}
        # Resolving every listed value rejects errors early, and puts its code in the digest.
        recipes = tuple(
            recipe
            for name, values in space.items()
            for value in values
            for recipe in factory.create_recipes(_format_proposal(first | {name: value}))
        )
        factory.check_settings_are_active(expand_grid(space))
        digest = compute_digest(store.fingerprint, repr(space), recipes)
        self._directory = store.directory / "searches" / digest

    def run_trials(self, trial_count: int) -> list[Trial]:
        """Train each trial that no other worker holds, then wait for theirs."""
        for index in range(trial_count):
            self._run_trial(index, blocking=False)
        trials = (self._run_trial(index, blocking=True) for index in range(trial_count))
        return [trial for trial in trials if trial]

    def _run_trial(self, index: int, blocking: bool) -> Trial | None:
        path = self._directory / f"{index}.json"
        with acquire_lock(path.with_suffix(".lock"), blocking) as is_acquired:
            if not is_acquired:
                return None
            if not path.exists():
                proposal = self._create_study(index).ask(self._distributions).params
                self._write_record(path, {"proposal": proposal})
            record = self._read_record(path)
            settings = _format_proposal(record["proposal"])
            try:
                recipes = self._factory.create_recipes(settings)
            except SodaError as error:  # A range can hold invalid values between valid bounds.
                self._write_record(path, record | {"status": "failed"})
                return Trial(settings, TrialOutcome("failed", error=get_first_line(error)))
            if record.get("status") == "pruned":
                run = self._store.get_run_path(recipes[0])
                return Trial(settings, TrialOutcome("pruned", (run,), (record["score"],)))
            if not blocking:
                logger.info("Trial %d: %s", index + 1, format_settings(settings))
            optuna_trial, epochs = (
                self._create_study(index).ask(),
                self._store.count_epochs(recipes[0]),
            )

            def report_validation(line: dict[str, Any]) -> None:
                if SELECTION_METRIC in line and line["epoch"] < epochs:
                    optuna_trial.report(line[SELECTION_METRIC], line["epoch"])
                    if optuna_trial.should_prune():
                        raise TrialPruned

            outcome = self._store.train_recipes(recipes, True, report_validation)
            if outcome.scores:
                lines = read_validations(outcome.runs[0])
                record["curve"] = [(line["epoch"], line[SELECTION_METRIC]) for line in lines]
                record["score"] = float(np.mean(outcome.scores))
            self._write_record(path, record | {"status": outcome.status})
            return Trial(settings, outcome)

    def _create_study(self, seed: int) -> Any:
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIAL_COUNT),
            pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIAL_COUNT),
        )
        states = optuna.trial.TrialState
        for record in map(self._read_record, sorted(self._directory.glob("[0-9]*.json"))):
            if "status" in record:
                study.add_trial(
                    optuna.trial.create_trial(
                        state=states.COMPLETE if record["status"] == "finished" else states.PRUNED,
                        params=record["proposal"],
                        distributions=self._distributions,
                        # A failure gets the worst score, so that the sampler avoids its region.
                        value=record.get("score", 0.0),
                        intermediate_values=dict(record.get("curve", [])),
                    )
                )
        return study

    def _read_record(self, path: Path) -> dict[str, Any]:
        with wrap_read_errors(self._store.directory, "sweep"):
            return dict(json.loads(path.read_text()))

    def _write_record(self, path: Path, record: dict[str, Any]) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(record))
