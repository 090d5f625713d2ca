"""Tests of Muon's updates and weight average, against NumPy and in training runs."""

import itertools
import logging

import jax
import numpy as np
import optax
import pytest
from builders import TINY_GIN, assert_same_models

from soda_jax import train
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.errors import Terminated
from soda_jax.io.arrays import load_arrays
from soda_jax.optimizers.muon import Muon
from soda_jax.runs.metrics_log import read_metrics
from soda_jax.training.checkpoint_policy import CheckpointPolicy

SHAPES = {
    "wide.kernel": (4, 6),
    "tall.kernel": (6, 4),
    "square.kernel": (5, 5),
    "embedding": (7, 4),
    "scale": (4,),
}


def orthogonalize_by_svd(momentum):
    """Apply the Newton-Schulz polynomial to the singular values, which is equivalent."""
    left, values, right = np.linalg.svd(momentum, full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return 0.2 * max(momentum.shape) ** 0.5 * (left * values @ right)


def compute_direction(name, gradients):
    def sum_with_decay(decay, power=1):
        return sum(decay**age * gradient**power for age, gradient in enumerate(gradients[::-1]))

    if name.endswith("kernel"):
        return orthogonalize_by_svd(gradients[-1] + 0.95 * sum_with_decay(0.95))
    step_count = len(gradients)
    first_moment = 0.09 * sum_with_decay(0.9) / (1 - 0.9 ** (step_count + 1))
    first_moment += 0.1 * gradients[-1] / (1 - 0.9**step_count)
    return first_moment / np.sqrt(0.01 * sum_with_decay(0.99, 2) / (1 - 0.99**step_count))


@pytest.mark.parametrize(("decay_start", "expected"), [(0, [1, 2, 2, 2]), (4, [1, 2, 1, 0.4])])
def test_learning_rate_warms_up_and_decays(decay_start, expected):
    optimizer = Muon(2.0, warmup_steps=2, decay_start=decay_start)
    rates = optimizer.get_learning_rate(np.array([0, 3, 15, 99]), 100)
    np.testing.assert_allclose(rates, expected, rtol=1e-6)


def test_muon_weights_and_average_match_numpy():
    rng = np.random.default_rng(0)
    expected = {name: rng.normal(0, rng.uniform(0.1, 2), shape) for name, shape in SHAPES.items()}
    expected["bias"] = np.zeros(3)
    scales = {name: max(np.sqrt(np.mean(array**2)), 0.01) for name, array in expected.items()}
    optimizer = Muon(0.1, 1e9, 0.3, warmup_steps=2, averaging=0.5, precision="float32")
    arrays = jax.tree.map(np.float32, expected)
    state = optimizer.create_transformation(0, 4).init(arrays)
    gradients, iterates = {name: [] for name in expected}, []

    @jax.jit
    def apply_gradients(step, gradients, state, arrays):
        updates, state = optimizer.create_transformation(step, 4).update(gradients, state, arrays)
        return optax.apply_updates(arrays, updates), state

    for step, rate in enumerate((0.05, 0.1, 0.1, 0.1)):
        for name, array in expected.items():
            gradients[name].append(rng.normal(size=array.shape))
            direction = compute_direction(name, gradients[name])
            decay = 0.3 * array if array.ndim > 1 else 0
            expected[name] = array - rate * (scales[name] * direction + decay)
        iterates.append(dict(expected))
        latest_gradients = {name: history[-1] for name, history in gradients.items()}
        arrays, state = apply_gradients(step, latest_gradients, state, arrays)
    averages = optimizer.get_final_weights(arrays, state)
    for name in expected:
        np.testing.assert_allclose(arrays[name], expected[name], atol=1e-5, err_msg=name)
        # With averaging=0.5, an iterate's weight is proportional to its one-based step index.
        mean = np.average([iterate[name] for iterate in iterates], axis=0, weights=[1, 2, 3, 4])
        np.testing.assert_allclose(averages[name], mean, atol=1e-5, err_msg=name)


def create_recipe(*overrides):
    gin_files = ["tiger.gin", "kmeans.gin", TINY_GIN]
    return resolve_recipe(gin_files, ["EPOCHS=2", "TOKENIZER_EPOCHS=0", *overrides])


@pytest.fixture(scope="module")
def averaged_run(shop_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("averaged")
    train(shop_data, run, create_recipe())
    return run


@pytest.fixture(scope="module")
def unaveraged_run(shop_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("unaveraged")
    train(shop_data, run, create_recipe("main/Muon.averaging=0"))
    return run


def test_train_losses_are_independent_of_averaging(averaged_run, unaveraged_run):
    runs = averaged_run, unaveraged_run
    losses, unaveraged_losses = ([line["loss"] for line in read_metrics(run)] for run in runs)
    assert len(losses) == 2
    assert losses == unaveraged_losses


def test_train_saves_averaged_weights(averaged_run, unaveraged_run):
    averaged, unaveraged = (
        load_arrays(run / "recommender.safetensors")["backbone.t5.token_embedder.embedding"]
        for run in (averaged_run, unaveraged_run)
    )
    assert not np.allclose(averaged, unaveraged)


def test_train_restores_average_when_resuming(
    shop_data, averaged_run, tmp_path, monkeypatch, caplog
):
    call_counter = itertools.count(1)

    def stop_at_call_20(policy, force=False):
        policy.should_stop = next(call_counter) == 20
        return policy.should_stop

    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setenv("SODA_JAX_CHECKPOINT_SECONDS", "0")  # One step in each call.
        patch.setattr(CheckpointPolicy, "should_save", stop_at_call_20)
        train(shop_data, tmp_path, create_recipe())
    with caplog.at_level(logging.INFO, "soda_jax"):
        train(shop_data, tmp_path, create_recipe())
    assert "Resuming stage 1" in caplog.text
    assert_same_models(tmp_path, averaged_run)
