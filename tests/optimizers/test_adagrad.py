"""Tests of Adagrad against its update rule in NumPy."""

import numpy as np

from soda_jax.optimizers.adagrad import Adagrad


def test_adagrad_updates_match_formula():
    optimizer, squares = Adagrad(0.3, max_gradient_norm=1e30, initial_accumulator=0.5), 0.5
    state = optimizer.create_transformation(0, 3).init(np.zeros(5, np.float32))
    for step, gradient in enumerate(np.float32(np.random.default_rng(0).normal(size=(3, 5)))):
        update, state = optimizer.create_transformation(step, 3).update(gradient, state)
        squares = squares + np.float64(gradient) ** 2
        np.testing.assert_allclose(update, -0.3 * gradient / np.sqrt(squares), rtol=1e-5)
