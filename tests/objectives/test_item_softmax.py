"""Tests of the item softmax against a float64 softmax over the catalogue."""

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT, MAX_HISTORY, SIZES, build_epoch
from scipy.special import logsumexp

from soda_jax.data.training_batches import TrainingBatches
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.item_softmax import ItemSoftmax, compute_strata_edges

MODEL, CATALOGUE = builders.create_model("pointer", has_item_head=True), builders.create_catalogue()
LOG = builders.create_random_log(12, 7)
(BATCH,) = build_epoch(TrainingBatches(LOG, MAX_HISTORY, 10**6, True))


def create_forward(model, key=None, batch=BATCH):
    model, catalogue = builders.copy_to_device((model, CATALOGUE))
    return Forward(None, model.to_module(), catalogue, batch, key=key)


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def expected_cosines():
    arrays = {name: np.float64(array) for name, array in MODEL.arrays.items()}
    tokens = 1 + CATALOGUE.ids + SIZES.codebook_size * np.arange(SIZES.id_length)
    keys = arrays["backbone.t5.token_embedder.embedding"][tokens].sum(axis=1)
    keys += CATALOGUE.vectors @ arrays["backbone.from_vector.kernel"] * SIZES.vector_dim**0.5
    keys[CATALOGUE.popularity.items[:30]] += arrays["backbone.item_embedding"]
    states = jax.jit(lambda model: create_forward(model).context.history.states)(MODEL)
    queries = np.float64(states)[BATCH.target_mask] @ arrays["item_query.kernel"]
    return normalize_rows(queries) @ normalize_rows(keys).T


@pytest.fixture(scope="module")
def loss_and_gradients():
    term = ItemSoftmax(temperature=0.2)
    return jax.jit(jax.value_and_grad(lambda model: term(create_forward(model))))(MODEL)


def test_item_softmax_is_exact_in_small_catalogue(loss_and_gradients, expected_cosines):
    logits, targets = expected_cosines / 0.2, BATCH.targets[BATCH.target_mask]
    expected = logsumexp(logits, axis=1) - logits[np.arange(len(targets)), targets]
    np.testing.assert_allclose(loss_and_gradients[0], expected.mean(), rtol=1e-5)


def test_item_softmax_gradient_omits_decoder_and_other_heads(loss_and_gradients):
    decoder_prefixes = "backbone.t5.decoder", "backbone.recency_bias", "backbone.pointer"
    omitted_prefixes = *decoder_prefixes, "history_projection", "preference_projection"
    gradients = loss_and_gradients[1].arrays
    assert {name for name, gradient in gradients.items() if np.any(gradient)} == {
        name for name in MODEL.arrays if not name.startswith(omitted_prefixes)
    }


def test_item_softmax_sampling_estimates_denominator_without_bias(expected_cosines):
    target_mask = np.zeros_like(BATCH.target_mask)
    target_mask[tuple(np.argwhere(BATCH.target_mask)[0])] = True
    term, batch = ItemSoftmax(temperature=0.3, negatives=8), BATCH._replace(target_mask=target_mask)
    keys = jax.random.split(jax.random.key(0), 4000)
    losses = np.float64(
        jax.jit(jax.vmap(lambda key: term(create_forward(MODEL, key, batch))))(keys)
    )
    logits = expected_cosines[0] / 0.3
    assert losses.std() > 0.05
    np.testing.assert_allclose(
        np.exp(losses).mean(), np.exp(logits - logits[batch.targets[target_mask]]).sum(), rtol=0.03
    )


@pytest.mark.parametrize("item_count", [1, ITEM_COUNT, 2048, 2049, 12_101, 10**7])
def test_compute_strata_edges_partitions_items(item_count):
    edges = compute_strata_edges(item_count, 2048)
    assert (edges[0], edges[-1], len(edges) - 1) == (0, item_count, min(item_count, 2048))
    assert np.diff(edges).min() >= 1
