"""Tests of BERT4Rec and its cloze loss against sequences that are masked one at a time."""

import dataclasses

import builders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import MAX_HISTORY, build_epoch
from scipy.special import log_softmax

from soda_jax import SodaError, load_recipe
from soda_jax.data.batches import build_history_batch
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.kernels.dropout import Dropout
from soda_jax.models.bert4rec import Bert4RecConfig
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.objectives.cloze import Cloze, sample_masked_targets
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.tiger import NextItem

ITEM_COUNT, MASK, KEY = 500, -1, jax.random.key(0)
CONFIG = Bert4RecConfig(8, 2, 12, 2, MAX_HISTORY, "float32")
SIZES = CatalogueSizes(ITEM_COUNT, id_length=1, codebook_size=ITEM_COUNT, vector_dim=0)
MODEL = builders.create_random_weights(
    lambda rngs: SequenceModel(CONFIG.build(SIZES, rngs), HeadSizes(), rngs)
)
CATALOGUE = Catalogue(None, np.arange(ITEM_COUNT, dtype=np.int32)[:, None])
# An item is its event's index, which identifies the event's basket. Some users have two windows.
LOG = builders.create_timed_log(50, 2 * MAX_HISTORY)
LOG = dataclasses.replace(LOG, events=np.arange(len(LOG.events), dtype=np.int32))
TIMES = LOG.columns["time"]
(BATCH,) = build_epoch(TrainingBatches(LOG, MAX_HISTORY, 1000, True))
sample_targets = jax.jit(lambda key: sample_masked_targets(BATCH, 0.4, key))


def encode_sequences(sequences):
    """Encode each list of items and masks in a row of its own."""
    shape = 128, 2 * MAX_HISTORY
    tokens, token_mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for row, sequence in enumerate(sequences):
        tokens[row, : len(sequence)], token_mask[row, : len(sequence)] = sequence, True
    key_mask = token_mask & (tokens != MASK)
    table = np.vstack([MODEL.arrays["backbone.embedding"], MODEL.arrays["backbone.mask_token"]])
    return np.float64(run_encoder(MODEL, table[tokens] * CONFIG.width**0.5, key_mask[:, None]))


@jax.jit
def run_encoder(model, x, attention_mask):
    return model.to_module().backbone.encoder(x, attention_mask, Dropout())


@jax.jit
def compute_loss_and_states(model, batch, key):
    module, masked = model.to_module(), sample_masked_targets(batch, 0.4, key)
    loss = Cloze(mask_rate=0.4)(Forward(None, module, CATALOGUE, batch, key=key))
    return loss, module.backbone.encode_masked_targets(batch, masked, Dropout())


def list_targets(batch, row, segment):
    segment_mask = np.asarray(batch.segments[row])[batch.target_slots[row]] == segment
    return batch.targets[row][segment_mask & batch.target_mask[row]].tolist()


def mask_window(items, targets, masked_targets):
    """Replace the events from a masked target's basket to the next target's, by their times."""
    target_times, masked_times = TIMES[targets], TIMES[masked_targets]
    tokens = [(TIMES[target], MASK, target) for target in masked_targets]
    for item in items:
        if max(target_times[target_times <= TIMES[item]], default=-1) not in masked_times:
            tokens.append((TIMES[item], item, None))
    return [token[1:] for token in sorted(tokens, key=lambda token: token[0])]


@pytest.mark.parametrize("seed", range(3))
def test_cloze_matches_windows_masked_one_at_a_time(seed):
    masked = jax.device_get(sample_targets(jax.random.key(seed)))
    windows = [
        mask_window(
            BATCH.items[row][segments == segment].tolist(),
            list_targets(BATCH, row, segment),
            list_targets(masked, row, segment),
        )
        for row, segments in enumerate(BATCH.segments)
        for segment in range(1, segments.max() + 1)
    ]
    states = encode_sequences([[token for token, _ in window] for window in windows])
    log_p = log_softmax(states @ MODEL.arrays["backbone.embedding"][:ITEM_COUNT].T, axis=-1)
    losses = [
        -log_p[row, index, target]
        for row, window in enumerate(windows)
        for index, (token, target) in enumerate(window)
        if token == MASK
    ]
    loss, _ = compute_loss_and_states(MODEL, BATCH, jax.random.key(seed))
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_encode_masked_targets_is_independent_of_masked_baskets(seed):
    key = jax.random.key(seed)
    masked, items = jax.device_get(sample_targets(key)), BATCH.items.copy()
    for row, segments in enumerate(BATCH.segments):
        for segment in range(1, segments.max() + 1):
            masked_times = TIMES[list_targets(masked, row, segment)]
            basket_mask = (segments == segment) & np.isin(TIMES[BATCH.items[row]], masked_times)
            items[row, basket_mask] = ITEM_COUNT - 1
    assert np.any(items != BATCH.items)
    changed_batch = BATCH._replace(items=items, targets=np.zeros_like(BATCH.targets))
    expected, actual = (
        np.asarray(compute_loss_and_states(MODEL, batch, key)[1])[masked.target_mask]
        for batch in (BATCH, changed_batch)
    )
    np.testing.assert_array_equal(actual, expected)


def test_sample_masked_targets_draws_each_row_uniformly():
    counts, draw_count = np.zeros(ITEM_COUNT), 300
    target_counts = BATCH.target_mask.sum(axis=1)
    expected_counts = -(-2 * target_counts // 5)
    for seed in range(draw_count):
        masked = jax.device_get(sample_targets(jax.random.key(seed)))
        np.testing.assert_array_equal(masked.target_mask.sum(axis=1), expected_counts)
        counts[masked.targets[masked.target_mask]] += 1
    expected = np.zeros(ITEM_COUNT)
    expected[BATCH.targets[BATCH.target_mask]] = np.repeat(
        expected_counts / target_counts, target_counts
    )
    np.testing.assert_allclose(counts / draw_count, expected, atol=0.12)


def test_encode_history_appends_mask_to_each_packed_history():
    histories = builders.create_sequences([[3, 1, 4, 1, 5, 9], [2, 6], [5, 3, 5]])
    batch = build_history_batch(histories, np.array([[0, -1], [1, 2]]), MAX_HISTORY)

    @jax.jit
    def encode_histories(model):
        return model.to_module().backbone.encode_history(CATALOGUE, batch, Dropout(), True)

    states = encode_sequences([[*history, MASK] for history in histories.to_lists()])
    actual = np.asarray(encode_histories(MODEL))[batch.target_mask]
    np.testing.assert_allclose(actual, states[np.arange(3), histories.lengths], atol=1e-5)


def test_next_item_rejects_bert4rec():
    catalogue = CATALOGUE._replace(ids=jnp.asarray(CATALOGUE.ids))
    with pytest.raises(SodaError, match="@Cloze"):
        NextItem()(Forward(None, MODEL.to_module(), catalogue, BATCH))


def test_cloze_rejects_other_backbone():
    with pytest.raises(SodaError, match="not GeneratorConfig"):
        Cloze()(Forward(None, builders.create_model("one_pass").to_module(), CATALOGUE, BATCH))


@pytest.mark.parametrize("mask_rate", [0.0, 1.0])
def test_load_recipe_rejects_invalid_mask_rate(mask_rate):
    with pytest.raises(SodaError, match="above 0 and below 1"):
        load_recipe("bert4rec.gin", **{"Cloze.mask_rate": mask_rate})
