"""Tunes and trains the study's runs."""

from pathlib import Path
from typing import NamedTuple

from harness.tasks import TaskBlocked, create_recipes, train_runs

from soda_jax.config.recipe import Recipe
from soda_jax.workflows.run_store import RunStore, TrialOutcome
from study.plan import ABLATIONS, ID_TYPES, INTERPRETATIONS, METHODS, SEED_COUNT, Settings

# The prefix of the SODA-T settings that an ablation makes inactive.
_INACTIVE_PREFIXES = {"Alternation, no loss": "SODA_", "Loss, no alternation": "alternate/"}


class TuningResult(NamedTuple):
    trials: list[tuple[Settings, TrialOutcome]]
    """Every trial's overrides of the base settings, and its outcome."""
    settings: Settings
    """Of the best trial, including the inherited ones."""


def create_method_recipes(
    method: str, settings: Settings, seed_count: int, *add_ons: str
) -> list[Recipe]:
    layout = () if method == "SASRec" else ("one_pass.gin",)
    gin_values = {name: repr(value) for name, value in settings.items()}
    return create_recipes([METHODS[method].gin_file, *layout, *add_ons], gin_values, seed_count)


class Study:
    def __init__(self, directory: Path, beauty_data: Path, pet_data: Path):
        self.beauty = RunStore(directory / "beauty", beauty_data)
        self.pet = RunStore(directory / "pet", pet_data)
        self._tuning_results: dict[str, TuningResult] = {}

    def tune_method(self, name: str) -> TuningResult:
        """Select by validation NDCG@10 on Beauty, with seed 0."""
        if name not in self._tuning_results:
            method = METHODS[name]
            inherited = self.tune_method(method.parent).settings if method.parent else {}
            base, trials = {**inherited, **method.base_settings}, []
            for change in ({}, *method.changes):
                recipes = create_method_recipes(name, {**base, **change}, 1)
                trials.append((change, self.beauty.train_recipes(recipes, blocking=False)))
            if any(outcome.status == "busy" for _, outcome in trials):
                raise TaskBlocked
            best_change, _ = max(trials, key=lambda trial: trial[1].scores)
            self._tuning_results[name] = TuningResult(trials, {**base, **best_change})
        return self._tuning_results[name]

    def create_tuned_recipe(self, method: str) -> Recipe:
        return create_method_recipes(method, self.tune_method(method).settings, 1)[0]

    def train_on_beauty(self, name: str) -> tuple[Path, ...]:
        """Return the runs of a method, an ablation, an interpretation or an ID type."""
        if name in ABLATIONS:
            prefix = _INACTIVE_PREFIXES.get(name, ())
            tuned = self.tune_method("SODA-T").settings
            settings = {key: value for key, value in tuned.items() if not key.startswith(prefix)}
            recipes = create_method_recipes("SODA-T", settings, SEED_COUNT, ABLATIONS[name])
        elif name in INTERPRETATIONS:
            add_ons, overrides = INTERPRETATIONS[name]
            settings = {**self.tune_method("SODA-T").settings, **overrides}
            recipes = create_method_recipes("SODA-T", settings, 1, *add_ons)
        elif name in ID_TYPES:
            # Item vectors would leak the content that random IDs are meant to withhold.
            settings = {**self.tune_method("TIGER").settings, "GeneratorConfig.item_vectors": False}
            recipes = create_method_recipes("TIGER", settings, 1, *filter(None, [ID_TYPES[name]]))
        else:
            recipes = create_method_recipes(name, self.tune_method(name).settings, SEED_COUNT)
        return train_runs(self.beauty, recipes)

    def train_on_pet(self, method: str) -> tuple[Path, ...]:
        return train_runs(self.pet, [self.create_tuned_recipe(method)])

    def has_tuned_defaults(self, method: str) -> bool:
        """Return whether the method's gin file has the selected settings."""
        return create_method_recipes(method, {}, 1) == [self.create_tuned_recipe(method)]
