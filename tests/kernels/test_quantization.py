"""Tests of residual quantization and of the divergences between its soft assignments."""

import jax
import numpy as np
import oracles
import pytest

from soda_jax.kernels.distributions import compute_leave_one_out_mean, compute_symmetric_kl
from soda_jax.kernels.quantization import compute_soft_assignments, quantize_residuals

TEMPERATURES = [1.0, 1e-1, 1e-3, 1e-5]
rng = np.random.default_rng(0)
VECTORS, TARGETS = rng.normal(0, 0.3, (2, 24, 8)).astype(np.float32)
CODEBOOKS = rng.normal(0, 0.2, (3, 16, 8)).astype(np.float32)


def test_quantize_residuals_matches_float64():
    quantized = quantize_residuals(VECTORS, CODEBOOKS)
    paths = [list(oracles.iterate_residuals(vector, CODEBOOKS)) for vector in VECTORS]
    assert quantized.codes.tolist() == [[code for _, _, code in path] for path in paths]
    np.testing.assert_allclose(
        quantized.residuals, [[residual for residual, _, _ in path] for path in paths], atol=1e-6
    )


def test_quantize_residuals_resolves_ties_to_first_code():
    assert not quantize_residuals(VECTORS, np.zeros_like(CODEBOOKS)).codes.any()


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_compute_soft_assignments_matches_float64(temperature):
    expected = oracles.compute_soft_assignments(VECTORS, CODEBOOKS, temperature)
    np.testing.assert_allclose(
        compute_soft_assignments(VECTORS, CODEBOOKS, temperature), expected, atol=1e-6 / temperature
    )


@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_compute_symmetric_kl_matches_closed_form(temperature):
    log_p, log_q = (
        compute_soft_assignments(inputs, CODEBOOKS, temperature)[:, 0]
        for inputs in (VECTORS, TARGETS)
    )
    mean_p, mean_q = (
        np.exp(np.float64(log_values)) @ CODEBOOKS[0] for log_values in (log_p, log_q)
    )
    expected = ((VECTORS - TARGETS) * (mean_p - mean_q)).sum(axis=1) / temperature
    np.testing.assert_allclose(compute_symmetric_kl(log_p, log_q), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("group_count", [2, 5, 1000])
def test_compute_leave_one_out_mean_matches_float64(temperature, group_count):
    rng = np.random.default_rng(group_count)
    log_p = np.asarray(compute_soft_assignments(VECTORS, CODEBOOKS, temperature)[:, 0])
    groups, row_mask = rng.integers(group_count, size=24), rng.random(24) < 0.8
    log_means, defined_mask = compute_leave_one_out_mean(log_p, groups.reshape(6, 4), row_mask)
    assert defined_mask.tolist() == row_mask.tolist()
    expected = [
        oracles.compute_leave_one_out_mean(log_p, groups, row_mask, row)
        for row in np.flatnonzero(row_mask)
    ]
    np.testing.assert_allclose(log_means[row_mask], expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize(
    ("group_count", "valid_row_count"), [(24, 24), (3, 20), (1, 24), (24, 1), (24, 0)]
)
def test_compute_leave_one_out_mean_gives_finite_loss_and_gradients(
    temperature, group_count, valid_row_count
):
    def compute_loss(vectors, codebooks):
        history, target = (
            compute_soft_assignments(inputs, codebooks, temperature)[:, -1]
            for inputs in (vectors, TARGETS)
        )
        negative, _ = compute_leave_one_out_mean(
            history, np.arange(24).reshape(6, 4) % group_count, np.arange(24) < valid_row_count
        )
        return (
            compute_symmetric_kl(history, target) - compute_symmetric_kl(negative, target)
        ).sum()

    value, gradients = jax.value_and_grad(compute_loss, (0, 1))(VECTORS, CODEBOOKS)
    assert np.isfinite(value)
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients)
