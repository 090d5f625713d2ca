"""Tests of the scorers that compare item vectors, against Python loops."""

import itertools

import builders
import numpy as np
import pytest
from builders import ITEM_COUNT, compute_scorer_features

from soda_jax.retrieval.data_scorers import Affinity, Resemblance

TRAINING = builders.create_random_log(30, 9, seed=1)
HISTORIES = builders.create_random_log(6, 24)
CONTENT = np.random.default_rng(2).normal(size=(ITEM_COUNT, 6)).astype(np.float32)


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)


def smooth_vectors(vectors):
    sums = np.zeros_like(vectors)
    for items in TRAINING.to_lists():
        for (index, item), (other_index, other) in itertools.permutations(enumerate(items), 2):
            if (gap := abs(index - other_index)) <= 5:
                sums[item] += vectors[other] / gap
    return normalize_rows(vectors + normalize_rows(sums))


@pytest.mark.parametrize(
    ("scorer", "vectors"),
    [
        (Resemblance(), normalize_rows(CONTENT)),
        (Affinity(dim=4), smooth_vectors(normalize_rows(CONTENT[:, :4]))),
    ],
    ids=["Resemblance", "Affinity"],
)
def test_features_match_python_loop(scorer, vectors):
    features = compute_scorer_features(scorer, TRAINING, HISTORIES, CONTENT)
    assert features.keys() == scorer.priors.keys()
    for user, history in enumerate(HISTORIES.to_lists()):
        cosines = [vectors @ vectors[item] for item in history[::-1][:16]]
        expected = {
            "recent": 2 * sum(0.65**age * x for age, x in enumerate(cosines[:8])),
            "latest": 4 * cosines[0],
            "nearest": 4 * np.max(cosines, axis=0).clip(0 if len(history) < 16 else None),
            "mean": 6 * np.mean(cosines, axis=0),
        }
        for name, values in features.items():
            np.testing.assert_allclose(values[user], expected[name], atol=1e-2)
