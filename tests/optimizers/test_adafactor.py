"""Tests of Adafactor against T5X's update rule in NumPy."""

import numpy as np

from soda_jax.optimizers.adafactor import Adafactor


def test_adafactor_updates_match_t5x_rule():
    rng = np.random.default_rng(0)
    arrays = {
        "matrix": np.float32(rng.normal(size=(128, 130))),
        "vector": np.float32(rng.normal(0, 1e-5, 7)),
    }
    optimizer = Adafactor(max_gradient_norm=1e9, constant_steps=1)
    state = optimizer.create_transformation(0, 3).init(arrays)
    row_moments = column_moments = vector_moments = 0
    for step in range(3):
        gradients = {
            name: np.float32(rng.normal(size=array.shape)) for name, array in arrays.items()
        }
        updates, state = optimizer.create_transformation(step, 3).update(gradients, state, arrays)
        decay, squares = 1 - (step + 1) ** -0.8, gradients["matrix"] ** 2
        row_moments = decay * row_moments + (1 - decay) * squares.mean(axis=1)
        column_moments = decay * column_moments + (1 - decay) * squares.mean(axis=0)
        vector_moments = decay * vector_moments + (1 - decay) * gradients["vector"] ** 2
        matrix_moments = np.outer(row_moments, column_moments) / row_moments.mean()
        for name, second_moments in (("matrix", matrix_moments), ("vector", vector_moments)):
            direction = gradients[name] / np.sqrt(second_moments)
            direction /= max(1, np.sqrt(np.mean(direction**2)))
            scale = 0.01 / np.sqrt(max(step, 1)) * max(np.sqrt(np.mean(arrays[name] ** 2)), 1e-3)
            np.testing.assert_allclose(updates[name], -scale * direction, rtol=1e-4)
