import numpy as np

from soda_jax import TokenizerInputs
from soda_jax.config.schedule import Pretraining


def test_select_fit_inputs_samples_one_batch_of_distinct_items():
    inputs = TokenizerInputs(np.arange(100.0)[:, None], np.arange(0, 100, 2), mesh=None)
    assert Pretraining(batch_size=8).select_fit_inputs(inputs) is inputs
    batch = Pretraining(batch_size=8, fit_on_one_batch=True).select_fit_inputs(inputs)
    values = set(batch.sample_vectors(100)[:, 0])
    assert len(values) == 8
    assert values < set(range(0, 100, 2))
    assert max(values) > 16
