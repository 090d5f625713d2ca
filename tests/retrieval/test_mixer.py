"""Tests of fitting a mixer to choices that a known function generated."""

import numpy as np

from soda_jax.retrieval.mixer import Candidates, Mixer, fit_mixer, rank_candidates

RNG, ROW_COUNT = np.random.default_rng(0), 8000
FEATURES = (RNG.normal(size=(ROW_COUNT, 3, 6)) * [[1], [2], [1]]).astype(np.float32)
CANDIDATES = Candidates(np.tile([0, 1, 2, 3, 4, -1], (ROW_COUNT, 1)), FEATURES)
NOISE, ALL_ROWS = RNG.gumbel(size=(ROW_COUNT, 6)), np.ones(ROW_COUNT, bool)
WEIGHTS, PRIORS = np.array([1.5, -0.7, 0.0]), np.array([0.0, 0.2, 0.1], np.float32)


def draw_labels(scores):
    return np.eye(6, dtype=np.float32)[np.argmax((scores + NOISE)[:, :5], axis=1)]


def fit_to_labels(labels, row_mask=ALL_ROWS, width=0):
    return fit_mixer(CANDIDATES, labels, row_mask, PRIORS, width, np.random.default_rng(0))


def test_fit_mixer_recovers_generating_weights():
    labels = draw_labels(WEIGHTS @ FEATURES)
    labels[::4] = 0  # The target is not a candidate.
    np.testing.assert_allclose(fit_to_labels(labels).weights, WEIGHTS, atol=0.08)


def test_fit_mixer_reads_only_masked_rows():
    labels, row_mask = draw_labels(WEIGHTS @ FEATURES), np.arange(ROW_COUNT) % 2 == 0
    other_labels = np.where(row_mask[:, None], labels, draw_labels(-WEIGHTS @ FEATURES))
    mixers = (fit_to_labels(values, row_mask) for values in (labels, other_labels))
    assert Mixer.to_json(next(mixers)) == Mixer.to_json(next(mixers))


def test_fit_mixer_returns_priors_without_labels():
    np.testing.assert_array_equal(fit_to_labels(np.zeros((ROW_COUNT, 6))).weights, PRIORS)


def test_fit_mixer_stays_near_priors_with_few_rows():
    mixer = fit_to_labels(draw_labels(WEIGHTS @ FEATURES), np.arange(ROW_COUNT) < 2)
    assert np.abs(mixer.weights - PRIORS).max() < 0.6


def test_hidden_units_learn_product_of_features():
    scores = 2 * FEATURES[:, 0] * FEATURES[:, 2]
    best_items = np.argmax(scores[:, :5], axis=1)
    linear, nonlinear = (
        np.mean(rank_candidates(CANDIDATES, mixer)[:, 0] == best_items)
        for mixer in (fit_to_labels(draw_labels(scores), width=width) for width in (0, 16))
    )
    assert linear < 0.4
    assert nonlinear > 0.8


def test_attribute_scores_matches_numerical_integral_of_gradient():
    rng = np.random.default_rng(0)
    mixer = Mixer(*(rng.normal(size=shape) for shape in (3, (5, 3), 5, 5)))
    features, baseline = rng.normal(size=(3, 4)), rng.normal(size=3)
    features[:, 0] = baseline
    differences = features - baseline[:, None]
    path = baseline[:, None] + np.linspace(0, 1, 20001)[:, None, None] * differences
    activity = np.mean(mixer.kernel @ path + mixer.bias[:, None] > 0, axis=0)
    gradients = mixer.weights[:, None] + np.einsum(
        "hf,h,hi->fi", mixer.kernel, mixer.outputs, activity
    )
    attributions = mixer.attribute_scores(features, baseline)
    np.testing.assert_allclose(attributions, gradients * differences, atol=1e-3)
