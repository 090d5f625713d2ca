"""Tests of the decoder-only backbone against a float64 model of one history at a time."""

import dataclasses

import builders
import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.special import log_softmax, softmax

from soda_jax.data.training_batches import TrainingBatches, find_examples, get_prefixes
from soda_jax.kernels.dropout import Dropout
from soda_jax.models.content_decoder_config import ContentDecoderConfig
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.models.siblings import SiblingIndex
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runtime.mesh import Mesh

CONFIG = ContentDecoderConfig(6, 2, 8, 2, 4, 12, item_embeddings=30, precision="float32")
SIZES = dataclasses.replace(builders.SIZES, content_dim=5)
MODEL = builders.create_random_weights(
    lambda rngs: SequenceModel(CONFIG.build(SIZES, rngs), HeadSizes(), rngs)
)
ARRAYS = {name.removeprefix("backbone."): np.float64(x) for name, x in MODEL.arrays.items()}
CONTENT = np.random.default_rng(2).normal(0, 0.3, (builders.ITEM_COUNT, 5)).astype(np.float16)
CATALOGUE = builders.create_catalogue()._replace(content=CONTENT)
CATALOGUE = CATALOGUE.replace_ids(CATALOGUE.ids)
EMBEDDINGS = np.pad(ARRAYS["head.item_embedding"], ((0, 10), (0, 0)))[CATALOGUE.popularity.ranks]
KEYS = EMBEDDINGS + np.pad(CATALOGUE.vectors, ((0, 0), (0, 1)))
LOG = builders.create_timed_log(20, 6, seed=1)


def normalize(x, name):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * ARRAYS[f"{name}.scale"]


def apply_layer(index, x, memory, bias):
    def project(name, values):
        return values @ ARRAYS[f"layers.{index}.{name}.kernel"]

    queries, keys, values = (
        project(f"attention.{name}", normalize(z, f"layers.{index}.pre_attention_layer_norm"))
        for name, z in (("query", x), ("key", memory), ("value", memory))
    )
    heads = [
        softmax(queries[:, dims] @ keys[:, dims].T + head_bias, axis=-1) @ values[:, dims]
        for dims, head_bias in zip((slice(4), slice(4, 8)), bias, strict=True)
    ]
    x = x + project("attention.out", np.hstack(heads))
    hidden = project("mlp.wi", normalize(x, f"layers.{index}.pre_mlp_layer_norm"))
    return x + project("mlp.wo", hidden.clip(0))


def embed_durations(name, seconds):
    buckets = np.log1p(np.nan_to_num(seconds) / 1e-3).astype(int)
    return 10 * ARRAYS[f"relative_time.{name}.table"][buckets] * ~np.isnan(seconds)[:, None]


def embed_prefix(codes):
    return sum(ARRAYS["embedding"][5 * level + code] for level, code in enumerate(codes))


def compute_log_p(items, times, request_time):
    """Return every item's log-probability of each of its codes."""
    ids, next_times = CATALOGUE.ids, np.append(times[1:], request_time)
    x = 0.3 * 7**0.5 * CATALOGUE.vectors[items] @ ARRAYS["from_vector.kernel"] + EMBEDDINGS[items]
    x += [embed_prefix(codes[:-1]) for codes in ids[items]]
    x += embed_durations("previous_gap", np.diff(times, prepend=np.nan))
    x += embed_durations("next_gap", next_times - times)
    offsets = np.arange(len(items))[:, None] - np.arange(len(items))
    bias = np.where(offsets >= 0, ARRAYS["item_position_bias"][:, offsets], -np.inf)
    seconds = (next_times[:, None] - times).clip(0)
    bias -= ARRAYS["relative_time.slopes"][:, None, None] * np.log1p(seconds)
    memory = apply_layer(0, x, x, bias)
    latest, ages = apply_layer(1, memory, memory, bias)[-1:], offsets[-1]
    profile = ARRAYS["profile_weights"][ages] @ CONTENT[items].astype(float)

    def compute_level_log_p(prefix):
        level, state = len(prefix), latest
        if level:
            code_bias = ARRAYS["code_position_bias"][:, ages]
            state = apply_layer(1, latest + embed_prefix(prefix), memory, code_bias)
        (state,) = normalize(state, "final_norm")
        query = state @ ARRAYS[f"head.queries.{level}.kernel"]
        gated_profile = (4 + state @ ARRAYS["head.gates"][level]) * profile
        if level < 2:
            logits = (ARRAYS["head.code_keys"] + ARRAYS["head.mean_vectors"])[level] @ query
            logits += ARRAYS["head.mean_content"][level] @ gated_profile
            logits += 10 * ARRAYS["head.code_biases"][level]
        else:
            logits, mask = np.full(5, -np.inf), (ids[:, :2] == prefix).all(axis=1)
            logits[ids[mask, 2]] = KEYS[mask] @ query + CONTENT[mask] @ gated_profile
        for codes, age in zip(ids[items], ages, strict=True):
            strength = ARRAYS["pointer_by_level"][level] + ARRAYS["pointer_by_age"][level, age]
            logits[codes[level]] += strength * (codes[:level] == prefix).all()
        return log_softmax(logits)

    return np.array([[compute_level_log_p(x[:level])[x[level]] for level in range(3)] for x in ids])


@pytest.fixture(scope="module")
def expected_examples():
    """Return the histories of `LOG`, their targets, and `compute_log_p` of each."""
    examples, times = find_examples(LOG), LOG.columns["time"]
    indices = LOG.starts[examples.users] + examples.positions
    histories = dataclasses.replace(get_prefixes(LOG, examples, 6), request_times=times[indices])
    log_p = [
        compute_log_p(LOG.events[start:][:length], times[start:][:length] / 1e6, times[index] / 1e6)
        for start, length, index in zip(histories.starts, histories.lengths, indices, strict=True)
    ]
    return histories, LOG.events[indices], np.array(log_p)


def test_decode_targets_of_packed_baskets_matches_float64(expected_examples):
    _, targets, log_p = expected_examples
    (batch,) = builders.build_epoch(TrainingBatches(LOG, 6, 1000, one_pass=True))
    assert batch.segments.max() > 1

    @jax.jit
    def decode_targets(model, catalogue, batch):
        backbone = model.to_module().backbone
        context = backbone.encode_history(catalogue, batch, Dropout(), False)
        return backbone.decode_targets(context, catalogue.ids[batch.targets], Dropout()).logits

    logits = np.asarray(decode_targets(MODEL, CATALOGUE, batch))[batch.target_mask]
    codes = CATALOGUE.ids[batch.targets[batch.target_mask]]
    actual = np.take_along_axis(log_softmax(logits, axis=-1), codes[..., None], -1)[..., 0]
    expected = log_p[np.arange(len(targets)), targets]
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected, axis=0), atol=2e-4)


def test_search_with_the_cache_matches_float64(expected_examples):
    histories, _, log_p = expected_examples
    items, scores = Searcher(MODEL, CATALOGUE, Mesh.create()).search(histories, 40)
    assert (np.sort(items) == np.arange(40)).all()
    np.testing.assert_allclose(scores, np.take_along_axis(log_p.sum(-1), items, 1), atol=5e-4)


def test_fit_sets_first_codewords_to_the_means_of_their_items():
    backbone = MODEL.to_module().backbone
    backbone.fit(CATALOGUE)
    expected = [CONTENT[CATALOGUE.ids[:, 0] == code].mean(0, dtype=float) for code in range(5)]
    np.testing.assert_allclose(backbone.head.mean_content.get_value()[0], expected, atol=1e-6)


def test_interpolate_items_averages_the_keys():
    weights = np.random.default_rng(0).dirichlet(np.ones(40), 3)
    actual = MODEL.to_module().backbone.interpolate_items(CATALOGUE, sparse.csr_array(weights))
    np.testing.assert_allclose(actual, weights @ KEYS[:, :7], atol=1e-6)


@pytest.mark.parametrize(("item_count", "id_length"), [(1, 2), (5, 1), (64, 4), (300, 6)])
def test_find_items_returns_exactly_the_items_under_a_prefix(item_count, id_length):
    rng, shape = np.random.default_rng(0), (5,) * id_length
    all_ids = np.stack(np.unravel_index(rng.permutation(5**id_length), shape), 1).astype(np.int32)
    ids, prefixes = all_ids[:item_count], all_ids[: 2 * item_count + 3, :-1]
    siblings = jax.jit(SiblingIndex.find_items)(SiblingIndex.from_ids(ids), ids, prefixes)
    for prefix, items in zip(prefixes, np.asarray(siblings), strict=True):
        expected = np.flatnonzero((ids[:, :-1] == prefix).all(axis=1))
        assert sorted(items[items >= 0]) == expected.tolist()
