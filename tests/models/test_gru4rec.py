"""Tests of GRU4Rec against a float64 recurrence over each history."""

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT, MAX_HISTORY, build_epoch
from scipy.special import expit, log_softmax

from soda_jax.data.training_batches import TrainingBatches
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.gru4rec import Gru4RecConfig
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.tiger import NextItem

CONFIG = Gru4RecConfig(8, 6, 2, MAX_HISTORY, "float32")
SIZES = CatalogueSizes(ITEM_COUNT, id_length=1, codebook_size=ITEM_COUNT, vector_dim=0)
MODEL = builders.create_random_weights(
    lambda rngs: SequenceModel(CONFIG.build(SIZES, rngs), HeadSizes(), rngs)
)
ARRAYS = {name.removeprefix("backbone."): np.float64(x) for name, x in MODEL.arrays.items()}
CATALOGUE = Catalogue(None, np.arange(ITEM_COUNT, dtype=np.int32)[:, None])


def compute_item_log_p(history):
    inputs = ARRAYS["embedding"][history] * np.sqrt(CONFIG.width)
    for layer in ("layers.0", "layers.1"):
        states = [np.zeros(CONFIG.state_dim)]
        for x in inputs:
            from_input = (x @ ARRAYS[f"{layer}.input.kernel"] + ARRAYS[f"{layer}.bias"]).reshape(
                3, -1
            )
            from_state = (states[-1] @ ARRAYS[f"{layer}.recurrent.kernel"]).reshape(3, -1)
            reset, update = expit(from_input[:2] + from_state[:2])
            candidate = np.tanh(from_input[2] + reset * from_state[2])
            states.append(update * states[-1] + (1 - update) * candidate)
        inputs = states[1:]
    output = inputs[-1] @ ARRAYS["output.kernel"]
    output *= ARRAYS["output_norm.scale"] / np.sqrt(np.mean(output**2) + 1e-6)
    return log_softmax(ARRAYS["embedding"][:ITEM_COUNT] @ output)


def test_next_item_on_packed_baskets_matches_recurrence_over_each_history():
    log = builders.create_timed_log(30, MAX_HISTORY)
    (batch,) = build_epoch(TrainingBatches(log, MAX_HISTORY, 1000, True))
    assert batch.segments.max() > 1

    @jax.jit
    def compute_loss(model, catalogue):
        return NextItem()(Forward(None, model.to_module(), catalogue, batch))

    losses = [
        -compute_item_log_p([x.item for x in events if x.time < target.time])[target.item]
        for events in builders.list_events(log)
        for target in events
        if target.is_target and target.time > events[0].time
    ]
    assert compute_loss(MODEL, CATALOGUE) == pytest.approx(np.mean(losses), rel=1e-5)
