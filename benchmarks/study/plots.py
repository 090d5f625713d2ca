"""SODA-T's sensitivity to its three hyperparameters."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from soda_jax.runs.metrics_log import SELECTION_METRIC, read_best_validation
from soda_jax.workflows.run_store import TrialOutcome
from study.plan import METHODS
from study.runs import Study

_SYMBOLS = {"SODA_WEIGHT": "λ", "SODA_TAU": "τ", "SODA_BETA": "β"}


def get_trials_by_value(study: Study, macro: str) -> dict[Any, TrialOutcome]:
    """Return SODA-T's successful trials that vary at most `macro`, sorted by its value."""
    base_value = METHODS["SODA-T"].base_settings[macro]
    trials: dict[Any, TrialOutcome] = {
        change.get(macro, base_value): outcome
        for change, outcome in study.tune_method("SODA-T").trials
        if set(change) <= {macro} and outcome.scores
    }
    return {value: trials[value] for value in sorted(trials)}


def plot_sensitivity(study: Study, path: Path) -> None:
    tiger_runs = study.train_on_beauty("TIGER")
    tiger_scores = [read_best_validation(run)[SELECTION_METRIC] for run in tiger_runs]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, len(_SYMBOLS), sharey=True)
    for panel, (macro, symbol) in zip(panels, _SYMBOLS.items(), strict=True):
        trials = get_trials_by_value(study, macro)
        scores = [outcome.scores[0] for outcome in trials.values()]
        panel.axhspan(
            min(tiger_scores), max(tiger_scores), color="0.85", label="TIGER, range of seeds"
        )
        panel.semilogx(list(trials), scores, "o-", label="SODA-T")
        panel.set_xlabel(symbol)
    panels[0].set_ylabel("Validation NDCG@10")
    panels[0].legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "soda"}):
        figure.savefig(path, metadata={"Date": None})
