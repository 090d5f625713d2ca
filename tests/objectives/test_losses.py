"""Tests of SODA's and TIGER's losses against float64."""

import types

import builders
import jax
import numpy as np
import oracles
import pytest
from builders import build_item_batch
from scipy.special import logsumexp
from scipy.stats import entropy

from soda_jax.models.backbone import DecodedTargets
from soda_jax.objectives.etegrec import SequenceItemAlignment
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.soda import Soda
from soda_jax.objectives.tiger import NextItem, Reconstruction
from soda_jax.tokenization.residual_quantizer import ResidualQuantizer
from soda_jax.tokenization.rq_vae import RqVaeConfig

rng = np.random.default_rng(0)
HISTORY_LATENTS, TARGET_LATENTS = rng.normal(0, 0.3, (2, 20, 8)).astype(np.float32)
CODEBOOKS = rng.normal(0, 0.2, (3, 16, 8)).astype(np.float32)
USERS, TARGET_MASK = rng.integers(9, size=20), rng.random(20) < 0.8


def create_stub_forward(history_latents, users=USERS):
    """Fill the cached properties that `Soda` reads, so that it needs no model or batch."""
    tokenizer = ResidualQuantizer(RqVaeConfig(codebook_size=16), levels=3, latent_dim=8)
    tokenizer.codebooks[...] = CODEBOOKS
    forward = Forward(tokenizer, None, None, types.SimpleNamespace(users=users.reshape(5, 4)))
    vars(forward).update(
        history_latents=history_latents,
        target_latents=TARGET_LATENTS,
        real=TARGET_MASK,
        distinct_mask=TARGET_MASK,
    )
    return forward


@jax.jit
@jax.value_and_grad
def compute_loss_and_gradient(history_latents, term, users=USERS):
    return term(create_stub_forward(history_latents, users))


@pytest.mark.parametrize(
    ("tau", "beta", "negative"),
    [
        (1.0, 100.0, 1.0),
        (0.1, 1.0, 1.0),
        (0.1, 1.0, 0.0),
        (1e-3, 1.0, 1.0),
        (1e-5, 1.0, 1.0),
        (1e-5, 1000.0, 1.0),
    ],
)
def test_soda_value_and_gradient_match_float64(tau, beta, negative):
    def compute_expected(history_latents):
        return oracles.compute_soda_loss(
            history_latents, TARGET_LATENTS, CODEBOOKS, USERS, TARGET_MASK, tau, beta, negative
        )

    term = Soda(tau=tau, beta=beta, negative=negative)
    loss, gradient = compute_loss_and_gradient(HISTORY_LATENTS, term)
    np.testing.assert_allclose(loss, compute_expected(HISTORY_LATENTS), rtol=1e-4)
    for direction in np.random.default_rng(1).normal(size=(3, *HISTORY_LATENTS.shape)):
        expected = oracles.compute_directional_derivative(
            compute_expected, np.float64(HISTORY_LATENTS), direction
        )
        np.testing.assert_allclose(np.sum(gradient * direction), expected, rtol=2e-3)


@pytest.mark.parametrize("tau", [0.1, 1e-5])
def test_soda_with_plus_distance_matches_float64_at_negated_tau(tau):
    def compute_expected(history_latents):
        return oracles.compute_soda_loss(
            history_latents, TARGET_LATENTS, CODEBOOKS, USERS, TARGET_MASK, -tau, 1.0
        )

    term = Soda(tau=tau, beta=1.0, plus_distance=True)
    loss, gradient = compute_loss_and_gradient(HISTORY_LATENTS, term)
    np.testing.assert_allclose(loss, compute_expected(HISTORY_LATENTS), rtol=1e-4)
    direction = np.random.default_rng(1).normal(size=HISTORY_LATENTS.shape)
    expected = oracles.compute_directional_derivative(
        compute_expected, np.float64(HISTORY_LATENTS), direction
    )
    np.testing.assert_allclose(np.sum(gradient * direction), expected, rtol=2e-3)


def test_sequence_item_alignment_with_plus_distance_matches_float64():
    history, target = (
        oracles.compute_soft_assignments(latents[TARGET_MASK], CODEBOOKS, -1.0)
        for latents in (HISTORY_LATENTS, TARGET_LATENTS)
    )
    expected = np.mean(oracles.compute_kl(history, target) + oracles.compute_kl(target, history))
    term = SequenceItemAlignment(plus_distance=True)
    loss = jax.jit(lambda: term(create_stub_forward(HISTORY_LATENTS)))()
    np.testing.assert_allclose(loss, expected, rtol=1e-4)


def test_soda_is_zero_with_single_user():
    loss, gradient = compute_loss_and_gradient(HISTORY_LATENTS, Soda(), np.zeros(20, int))
    assert loss == 0
    assert not gradient.any()


def test_soda_diagnostics_report_entropy_per_level():
    term = Soda(tau=0.1)
    diagnostics = jax.jit(lambda: term.compute_diagnostics(create_stub_forward(HISTORY_LATENTS)))()
    for side, latents in (("history", HISTORY_LATENTS), ("target", TARGET_LATENTS)):
        log_p = oracles.compute_soft_assignments(latents[TARGET_MASK], CODEBOOKS, 0.1)
        expected = entropy(np.exp(log_p), base=2, axis=-1).mean(axis=0)
        actual = [diagnostics[f"{side}_entropy_{level}"] for level in (1, 2, 3)]
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_next_item_is_cross_entropy_plus_z_loss(temperature):
    catalogue, logits = (
        builders.create_catalogue(),
        np.random.default_rng(0).normal(0, 3, (20, 3, 5)),
    )
    forward = types.SimpleNamespace(
        logits=logits, catalogue=catalogue, targets=np.arange(20), real=TARGET_MASK
    )
    token_losses = [
        logsumexp(scores) - scores[code] + 0.01 * logsumexp(scores) ** 2
        for row in np.flatnonzero(TARGET_MASK)
        for scores, code in zip(logits[row] / temperature, catalogue.ids[row], strict=True)
    ]
    forward.decoded, forward.batch = DecodedTargets(logits), types.SimpleNamespace(soft_items=None)
    loss = NextItem(z_loss=0.01, temperature=temperature)(forward)
    np.testing.assert_allclose(loss, np.mean(token_losses), rtol=1e-5)


def test_reconstruction_averages_value_and_codebook_gradient_over_distinct_targets():
    tokenizer, catalogue = builders.create_tokenizer(), builders.create_catalogue()
    arrays, codebooks, items = tokenizer.arrays, tokenizer.arrays["codebooks"], [3, 5, 8]
    batch = build_item_batch(np.array([3, 5, 3, 3, 8]))

    def compute_loss(tokenizer, catalogue):
        return Reconstruction()(Forward(tokenizer.to_module(), None, catalogue, batch))

    loss_sum, gradient_sum = 0, np.zeros(codebooks.shape)
    for vector in catalogue.vectors[items]:
        quantized = 0
        levels = oracles.iterate_residuals(oracles.apply_mlp(arrays, "encoder", vector), codebooks)
        for level, (residual, distances, code) in enumerate(levels):
            loss_sum += 1.25 * distances[code]
            quantized += codebooks[level, code]
            gradient_sum[level, code] += 2 * (codebooks[level, code] - residual)
        loss_sum += np.sum((oracles.apply_mlp(arrays, "decoder", quantized) - vector) ** 2)
    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(tokenizer, catalogue)
    np.testing.assert_allclose(loss, loss_sum / len(items), rtol=1e-5)
    np.testing.assert_allclose(gradients.arrays["codebooks"], gradient_sum / len(items), atol=1e-5)
