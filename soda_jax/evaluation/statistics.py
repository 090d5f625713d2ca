"""Confidence intervals over seeds, and paired tests over users."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """The half-width of Student's 95% interval; None for a single value."""
    p: float | None
    """Two-sided, against a true mean of 0."""


def estimate_mean(values: Float[np.ndarray, " sample"] | Sequence[float]) -> Estimate:
    """Apply a one-sample t-test.

    >>> [round(value, 3) for value in estimate_mean([1.0, 2.0, 3.0])]
    [2.0, 2.484, 0.074]
    """
    mean, degrees_of_freedom = float(np.mean(values)), len(values) - 1
    if not degrees_of_freedom:
        return Estimate(mean, None, None)
    error = float(stats.sem(values))
    p = 2 * stats.t.sf(abs(mean) / error, degrees_of_freedom) if error else float(mean == 0)
    return Estimate(mean, error * float(stats.t.ppf(0.975, degrees_of_freedom)), float(p))


class Summary(NamedTuple):
    """A metric, or a difference of two, with its two sources of variance."""

    over_users: Estimate
    """One sample is a user's mean over the seeds."""
    over_seeds: Estimate
    """One sample is a seed's mean over the users."""


def summarize_metric(values: Float[np.ndarray, "seed user"]) -> Summary:
    return Summary(estimate_mean(values.mean(axis=0)), estimate_mean(values.mean(axis=1)))


def summarize_paired_difference(
    values: Float[np.ndarray, "seed user"], base: Float[np.ndarray, "seed user"]
) -> Summary:
    """Summarize `values - base` on the same users. Seeds are paired if their counts are equal."""
    if len(values) == len(base):
        return summarize_metric(values - base)
    return summarize_metric((values.mean(axis=0) - base.mean(axis=0))[None])


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values for multiple comparisons.

    >>> apply_holm_correction([0.04, 0.01, 0.03])
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()
