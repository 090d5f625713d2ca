"""Paired tests of the effect of SODA and of its parts."""

from collections.abc import Iterable

import numpy as np
from harness.markdown import format_mean, format_table
from harness.scoring import METRIC_TITLES, SeedMetrics

from soda_jax.evaluation.statistics import Summary, apply_holm_correction, summarize_metric
from study.plan import PAIRS

_LOSS, _ALTERNATION = "Loss, no alternation", "Alternation, no loss"
# An effect is a weighted sum of methods' scores.
_CONTRASTS: dict[str, dict[str, float]] = {
    **{f"{soda} over {base}": {soda: 1, base: -1} for base, soda in PAIRS},
    "The loss": {"SODA-T": 0.5, _LOSS: 0.5, _ALTERNATION: -0.5, "TIGER": -0.5},
    "Alternation": {"SODA-T": 0.5, _LOSS: -0.5, _ALTERNATION: 0.5, "TIGER": -0.5},
    "The negative": {"SODA-T": 1, "No negative": -1},
}


def estimate_effects(scores: dict[str, SeedMetrics], metric: str) -> dict[str, Summary]:
    """Estimate the effects whose methods are all in `scores`, on their common seeds."""
    effects = {}
    for effect, weights in _CONTRASTS.items():
        if weights.keys() <= scores.keys():
            seed_count = min(len(scores[name][metric]) for name in weights)
            terms = [weight * scores[name][metric][:seed_count] for name, weight in weights.items()]
            effects[effect] = summarize_metric(np.sum(terms, axis=0))
    return effects


def correct_p_values(p_values: Iterable[float | None]) -> list[float]:
    """Apply Holm's correction. A comparison without a p-value counts, with p = 1."""
    return apply_holm_correction([1.0 if p is None else p for p in p_values])


def format_effects(scores: dict[str, SeedMetrics]) -> str:
    """Format one table for Recall@10 and one for NDCG@10, with Holm's correction within a table."""
    tables = []
    for metric in ("recall", "ndcg"):
        effects, rows = estimate_effects(scores, metric), []
        corrected = correct_p_values(effect.over_users.p for effect in effects.values())
        for (name, (users, seeds)), corrected_p in zip(effects.items(), corrected, strict=True):
            p_cells = ("" if p is None else f"{p:.2g}" for p in (users.p, corrected_p, seeds.p))
            rows.append([name, format_mean(users.mean, users.margin, signed=True), *p_cells])
        headings = "Effect", METRIC_TITLES[metric], "p, users", "p, users, corrected", "p, seeds"
        tables.append(format_table(headings, rows))
    return "\n\n".join(tables)
