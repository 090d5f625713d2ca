"""Tests of `SoftCodeTargets` against float64."""

import builders
import jax
import numpy as np
import oracles
import pytest
from scipy.special import log_softmax

from soda_jax import SodaError, load_recipe
from soda_jax.models.backbone import DecodedTargets
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.soft_codes import SoftCodeTargets

rng = np.random.default_rng(0)
TOKENIZER, CATALOGUE = builders.create_tokenizer(), builders.create_catalogue()
TARGETS, TARGET_MASK = rng.integers(builders.ITEM_COUNT, size=20), rng.random(20) < 0.8
LOGITS = rng.normal(0, 3, (20, 3, 5)).astype(np.float32)


@jax.jit
def compute_loss_and_gradients(term):
    def compute_loss(logits, tokenizer):
        forward = Forward(tokenizer.to_module(), None, CATALOGUE, None)
        decoded = DecodedTargets(logits)
        vars(forward).update(decoded=decoded, targets=TARGETS, real=TARGET_MASK)
        return term(forward)

    return jax.value_and_grad(compute_loss, (0, 1))(LOGITS, TOKENIZER)


@pytest.mark.parametrize("temperature", [1.0, 0.1, 1e-5])
def test_soft_code_targets_value_and_gradient_match_float64(temperature):
    latents = oracles.apply_mlp(TOKENIZER.arrays, "encoder", CATALOGUE.vectors[TARGETS])
    log_p = oracles.compute_soft_assignments(latents, TOKENIZER.arrays["codebooks"], temperature)
    p = np.concatenate([np.exp(log_p), np.eye(5)[CATALOGUE.ids[TARGETS, 2:]]], axis=1)
    log_q = log_softmax(np.float64(LOGITS), axis=-1)
    weights = TARGET_MASK[:, None, None] / (3 * TARGET_MASK.sum())

    loss, (gradient, _) = compute_loss_and_gradients(SoftCodeTargets(temperature=temperature))
    np.testing.assert_allclose(loss, -np.sum(weights * p * log_q), rtol=1e-5)
    np.testing.assert_allclose(gradient, weights * (np.exp(log_q) - p), atol=1e-6)


def test_soft_code_targets_sends_no_gradient_to_tokenizer():
    _, (_, gradients) = compute_loss_and_gradients(SoftCodeTargets(temperature=1.0))
    assert [name for name, array in gradients.arrays.items() if array.any()] == []


def test_load_recipe_rejects_zero_soft_target_temperature():
    with pytest.raises(SodaError, match="temperature is 0"):
        load_recipe("tiger.gin", "soft_code_targets.gin", **{"SoftCodeTargets.temperature": 0})
