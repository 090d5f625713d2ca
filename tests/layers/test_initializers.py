"""Tests of the host initializers against SciPy's distributions."""

import jax
import numpy as np
import pytest
from scipy import stats

from soda_jax.layers.initializers import create_normal_initializer, create_scaled_initializer

SHAPE = 100, 300
TRUNCATED_SCALE = 0.1 / stats.truncnorm(-2, 2).std()


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [
        (create_normal_initializer(0.3), stats.norm(0, 0.3)),
        (create_scaled_initializer(4.0, "fan_in", "normal"), stats.norm(0, 0.2)),
        (create_scaled_initializer(6.0, "fan_avg", "uniform"), stats.uniform(-0.3, 0.6)),
        (
            create_scaled_initializer(1.0, "fan_in", "truncated_normal"),
            stats.truncnorm(-2, 2, scale=TRUNCATED_SCALE),
        ),
    ],
)
def test_initializer_samples_from_distribution(initializer, expected):
    values = np.asarray(initializer(jax.random.key(0), SHAPE))
    assert (values.shape, values.dtype) == (SHAPE, np.float32)
    assert stats.kstest(values.ravel(), expected.cdf).pvalue > 0.001


def test_initializer_gives_the_same_values_under_jit_and_vmap():
    initializer, keys = create_normal_initializer(1.0), jax.random.split(jax.random.key(0))
    expected = [initializer(key, (2, 3)) for key in keys]
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(lambda key: initializer(key, (2, 3))))(keys), expected
    )


def test_initializer_samples_nothing_under_eval_shape():
    key, shape = jax.random.key(0), (2**24, 2**24)
    assert jax.eval_shape(lambda: create_normal_initializer(1.0)(key, shape)).shape == shape
