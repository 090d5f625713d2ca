"""The readings that SODA's paper leaves open, each against TIGER at the same training length."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness.markdown import format_mean, format_table
from harness.scoring import format_seed_mean
from harness.tasks import create_recipes, train_runs

from soda_jax.errors import require
from soda_jax.evaluation.statistics import summarize_paired_difference
from soda_jax.runs.directory import RunDirectory
from soda_jax.workflows.run_store import RunStore
from soda_jax.workflows.sweep import Settings
from study.effects import correct_p_values
from study.metrics import score_runs

_TIGER = "tiger.gin", "one_pass.gin"
_SODA_T = "soda_tiger.gin", "one_pass.gin"
_SODA_LOSS = *_SODA_T, "ablations/no_alternation.gin"
# The paper publishes only ranges: 1e-6 to 1e-2 for the weight, and 1e-5 to 1 for tau. These are
# near their geometric means, and keep the gradient's scale, weight * beta / tau, at our default's.
_SMALL_VALUES = {"SODA_WEIGHT": "1e-4", "SODA_TAU": "1e-3"}
_HEADINGS = (
    *("Reading", "Seeds", "Recall@10", "Minus its TIGER"),
    *("p, users, corrected", "Difference by seed"),
)

type SeedRecalls = Mapping[int, np.ndarray]
"""Every user's test Recall@10, by the index of each finished seed."""


class Reading(NamedTuple):
    gin_files: tuple[str, ...]
    settings: Settings
    baseline: str | None = None
    """The name of the row that this one is paired with; None for such a row."""


def list_readings(epochs: int, weak_epochs: int) -> dict[str, Reading]:
    full, short = {"EPOCHS": str(epochs)}, {"EPOCHS": str(weak_epochs)}
    tiger, weak_tiger = f"TIGER, {epochs} epochs", f"Weak TIGER, {weak_epochs} epochs"
    projection = {"GeneratorConfig.projection_layers": "(256,)"}
    return {
        tiger: Reading(_TIGER, full),
        "SODA's loss": Reading(_SODA_LOSS, full, tiger),
        "The loss at λ = 10⁻⁴, τ = 10⁻³": Reading(_SODA_LOSS, full | _SMALL_VALUES, tiger),
        "The loss with a hidden projection layer": Reading(_SODA_LOSS, full | projection, tiger),
        "The loss on plus the distance": Reading(
            (*_SODA_LOSS, "ablations/plus_distance.gin"), full, tiger
        ),
        "IDs from several checkpoints, no loss": Reading(
            (*_TIGER, "id_checkpoints.gin"), full, tiger
        ),
        "The loss and alternation (SODA-T)": Reading(_SODA_T, full, tiger),
        weak_tiger: Reading(_TIGER, short),
        f"SODA's loss, {weak_epochs} epochs": Reading(_SODA_LOSS, short, weak_tiger),
        f"SODA-T, {weak_epochs} epochs": Reading(_SODA_T, short, weak_tiger),
    }


def format_readings(readings: Mapping[str, Reading], recalls: Mapping[str, SeedRecalls]) -> str:
    """Format each row on the seeds that both it and its baseline have.

    Holm's correction counts unfinished comparisons too, so a partial table overstates nothing.
    """
    rows, p_values = {}, {}
    for name, (*_, baseline) in readings.items():
        seeds = sorted(recalls[name].keys() & recalls[baseline or name].keys())
        values, base = (
            np.array([recalls[key][seed] for seed in seeds]) for key in (name, baseline or name)
        )
        rows[name] = [name, str(len(seeds)), format_seed_mean(values) if seeds else "", "", "", ""]
        if baseline:
            p_values[name] = None
        if baseline and seeds:
            mean, margin, p_values[name] = summarize_paired_difference(values, base).over_users
            by_seed = ", ".join(f"{value:+.4f}" for value in (values - base).mean(axis=1))
            rows[name][3:] = format_mean(mean, margin, signed=True), "", by_seed
    for name, corrected_p in zip(p_values, correct_p_values(p_values.values()), strict=True):
        rows[name][4] = "" if p_values[name] is None else f"{corrected_p:.2g}"
    return format_table(_HEADINGS, rows.values())


class ReadingStudy:
    def __init__(
        self,
        store: RunStore,
        readings: Mapping[str, Reading],
        add_ons: Sequence[str],
        seed_count: int,
    ):
        self._store, self._readings = store, readings
        self._recipes = {
            name: create_recipes([*gin_files, *add_ons], settings, seed_count)
            for name, (gin_files, settings, _) in readings.items()
        }

    def train_seed(self, index: int) -> None:
        """Train every row at one seed, so that an interrupted study has complete pairs."""
        recipes = {name: seeds[index] for name, seeds in self._recipes.items()}
        self._store.train_available(recipes)
        for recipe in recipes.values():
            train_runs(self._store, [recipe])  # Raises if the run failed, or another worker has it.

    def _list_finished_runs(self, name: str) -> dict[int, Path]:
        runs = enumerate(map(self._store.get_run_path, self._recipes[name]))
        return {index: run for index, run in runs if RunDirectory(run).is_finished()}

    def format_finished_runs(self) -> str:
        recalls = {
            name: {
                index: score_runs(self._store, [run])["recall"][0]
                for index, run in self._list_finished_runs(name).items()
            }
            for name in self._readings
        }
        require(
            any(recalls.values()),
            f"{self._store.directory} has no finished run with these settings; repeat the "
            "training command's options, or train first.",
        )
        return format_readings(self._readings, recalls)
