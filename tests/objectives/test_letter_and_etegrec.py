"""Tests of loss values and gradients against float64, on a batch with duplicates and padding."""

import functools

import builders
import jax
import numpy as np
import oracles
import pytest
from builders import ITEM_COUNT, LATENT_DIM, MAX_HISTORY, build_epoch
from scipy.special import log_softmax

from soda_jax.data.training_batches import TrainingBatches
from soda_jax.objectives.etegrec import PreferenceSemanticAlignment, SequenceItemAlignment
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.letter import CollaborativeRegularizer, DiversityRegularizer
from soda_jax.objectives.soda import Soda
from soda_jax.objectives.tiger import NextItem, Reconstruction

LOG = builders.create_random_log(20, 7)
BATCH = build_epoch(TrainingBatches(LOG, MAX_HISTORY, 50, True))[0]
TOKENIZER, MODEL = builders.create_tokenizer(), builders.create_model("one_pass")
EMBEDDINGS = np.float32(np.random.default_rng(2).normal(size=(ITEM_COUNT, LATENT_DIM)))
CATALOGUE = builders.create_catalogue()._replace(collaborative=EMBEDDINGS)

_, FIRST_INDICES = np.unique(np.where(BATCH.target_mask, BATCH.targets, -1), return_index=True)
DISTINCT_INDICES = FIRST_INDICES[BATCH.target_mask.ravel()[FIRST_INDICES]]
TARGETS = BATCH.targets.ravel()[DISTINCT_INDICES]
CODEBOOKS = np.float64(TOKENIZER.arrays["codebooks"])
LATENTS = oracles.apply_mlp(TOKENIZER.arrays, "encoder", CATALOGUE.vectors[TARGETS])
CODES = oracles.compute_codes(LATENTS, CODEBOOKS)
# The straight-through estimator adds these to the latents as constants.
QUANTIZATION_OFFSETS = oracles.sum_codewords(CODES, CODEBOOKS) - LATENTS
CLUSTERS = np.array([[0, 0, 1, 1, 1], [0, 1, 0, 1, 1]])

HISTORY_MODULES = {"t5.token_embedder", "t5.encoder", "from_vector"}
DECODER_MODULES = {"t5.decoder", "recency_bias"}


def create_forward(tokenizer=TOKENIZER, model=MODEL, key=None):
    tokenizer, model, catalogue = builders.copy_to_device((tokenizer, model, CATALOGUE))
    return Forward(tokenizer.to_module(), model.to_module(), catalogue, BATCH, key=key)


@functools.cache
def compute_backbone_outputs():
    """Return the oracles' inputs: pooled histories and first decoder states, tested elsewhere."""

    @jax.jit
    def run_backbone():
        forward = create_forward()
        return forward.model.backbone.pool_history(forward.context), forward.decoded.states[:, 0]

    return [
        np.float64(output).reshape(BATCH.target_mask.size, -1)[DISTINCT_INDICES]
        for output in run_backbone()
    ]


def compute_latents(arrays):
    return oracles.apply_mlp(arrays, "encoder", CATALOGUE.vectors[TARGETS])


def compute_reconstructions(arrays):
    return oracles.apply_mlp(arrays, "decoder", compute_latents(arrays) + QUANTIZATION_OFFSETS)


def compute_collaborative_loss(arrays):
    quantized = compute_latents(arrays) + QUANTIZATION_OFFSETS
    return oracles.compute_in_batch_loss(quantized @ EMBEDDINGS[TARGETS].T)


def compute_sequence_item_loss(arrays):
    def compute_log_p(latents, unperturbed_latents):
        codewords = CODEBOOKS[np.arange(2), oracles.compute_codes(unperturbed_latents, CODEBOOKS)]
        residuals = latents[:, None] - (np.cumsum(codewords, axis=1) - codewords)
        return log_softmax(-((residuals[:, :, None] - arrays["codebooks"]) ** 2).sum(-1), axis=-1)

    pooled, _ = compute_backbone_outputs()
    item = compute_log_p(compute_latents(arrays), LATENTS)
    history = compute_log_p(
        oracles.apply_mlp(arrays, "history_projection", pooled),
        oracles.apply_mlp(MODEL.arrays, "history_projection", pooled),
    )
    return np.mean(oracles.compute_kl(item, history) + oracles.compute_kl(history, item))


def compute_preference_semantic_loss(arrays):
    preferences = oracles.apply_mlp(arrays, "preference_projection", compute_backbone_outputs()[1])
    items = compute_reconstructions(arrays)
    logits = preferences @ items.T / np.outer(*np.linalg.norm([preferences, items], axis=-1)) / 0.07
    return oracles.compute_in_batch_loss(logits) + oracles.compute_in_batch_loss(logits.T)


def compute_reconstruction_loss(arrays):
    codewords = CODEBOOKS[np.arange(2), CODES]
    prefix_sums = np.cumsum(codewords, axis=1) - codewords
    errors = compute_reconstructions(arrays) - CATALOGUE.vectors[TARGETS]
    codebook_errors = LATENTS[:, None] - prefix_sums - arrays["codebooks"][np.arange(2), CODES]
    commitment_errors = compute_latents(arrays)[:, None] - prefix_sums - codewords
    total = np.sum(errors**2) + np.sum(codebook_errors**2) + 0.25 * np.sum(commitment_errors**2)
    return total / len(TARGETS)


def compute_expected_diversity_loss(codebooks):
    losses = []
    for codes in CODES:
        for level, code in enumerate(codes):
            other_codes = np.delete(np.arange(5), code)
            log_p = log_softmax(codebooks[level, other_codes] @ codebooks[level, code])
            losses.append(-log_p[CLUSTERS[level, other_codes] == CLUSTERS[level, code]].mean())
    return np.mean(losses)


@functools.cache
def compute_loss_and_gradients(term):
    def compute_loss(tokenizer, model):
        return term(create_forward(tokenizer, model))

    loss, (tokenizer, model) = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(TOKENIZER, MODEL)
    return loss, jax.tree.map(np.asarray, tokenizer.arrays | model.arrays)


def get_modules_with_gradients(gradients):
    names = [name.removeprefix("backbone.") for name in gradients if gradients[name].any()]
    return {".".join(name.split(".")[: 1 + name.startswith("t5.")]) for name in names}


parametrize_terms = pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        (CollaborativeRegularizer(), compute_collaborative_loss),
        (SequenceItemAlignment(), compute_sequence_item_loss),
        (PreferenceSemanticAlignment(), compute_preference_semantic_loss),
        (Reconstruction(), compute_reconstruction_loss),
    ],
)


@parametrize_terms
def test_loss_value_matches_float64(term, compute_expected):
    assert len(TARGETS) < BATCH.target_mask.sum() < BATCH.target_mask.size
    arrays = jax.tree.map(np.float64, TOKENIZER.arrays | MODEL.arrays)
    loss, _ = compute_loss_and_gradients(term)
    np.testing.assert_allclose(loss, compute_expected(arrays), rtol=1e-4)


@parametrize_terms
def test_loss_gradient_matches_finite_differences(term, compute_expected):
    arrays = jax.tree.map(np.float64, TOKENIZER.arrays | MODEL.arrays)
    _, gradients = compute_loss_and_gradients(term)
    head_names = "history_projection.layers.0.kernel", "preference_projection.layers.0.kernel"
    rng = np.random.default_rng(0)
    for name in (*TOKENIZER.arrays, *head_names):
        direction = rng.normal(size=arrays[name].shape)
        expected = oracles.compute_directional_derivative(
            lambda array, name=name: compute_expected(arrays | {name: array}),
            arrays[name],
            direction,
        )
        actual = np.sum(gradients[name] * direction)
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("term", "expected_modules"),
    [
        (Reconstruction(), {"encoder", "decoder", "codebooks"}),
        (NextItem(temperature=0.7), HISTORY_MODULES | DECODER_MODULES),
        (CollaborativeRegularizer(), {"encoder"}),
        (SequenceItemAlignment(), {"encoder", "codebooks", "history_projection"} | HISTORY_MODULES),
        (
            PreferenceSemanticAlignment(),
            {"encoder", "decoder", "preference_projection"} | HISTORY_MODULES | DECODER_MODULES,
        ),
        (Soda(tau=1.0, beta=1.0), {"encoder", "codebooks", "history_projection"} | HISTORY_MODULES),
    ],
)
def test_loss_gradient_is_nonzero_only_in_expected_modules(term, expected_modules):
    assert get_modules_with_gradients(compute_loss_and_gradients(term)[1]) == expected_modules


@pytest.fixture(scope="module")
def diversity_loss_and_gradients():
    def compute_mean_loss(tokenizer):
        term = DiversityRegularizer(clusters=CLUSTERS)
        keys = jax.random.split(jax.random.key(0), 4000)
        return jax.vmap(lambda key: term(create_forward(tokenizer, key=key)))(keys).mean()

    loss, gradients = jax.jit(jax.value_and_grad(compute_mean_loss))(TOKENIZER)
    return loss, gradients.arrays


def test_diversity_regularizer_draws_positives_uniformly_from_cluster(diversity_loss_and_gradients):
    loss, gradients = diversity_loss_and_gradients
    np.testing.assert_allclose(loss, compute_expected_diversity_loss(CODEBOOKS), rtol=2e-3)
    direction = np.random.default_rng(0).normal(size=CODEBOOKS.shape)
    np.testing.assert_allclose(
        np.sum(gradients["codebooks"] * direction),
        oracles.compute_directional_derivative(
            compute_expected_diversity_loss, CODEBOOKS, direction
        ),
        atol=5e-3,
    )


def test_diversity_regularizer_trains_only_codebooks(diversity_loss_and_gradients):
    assert get_modules_with_gradients(diversity_loss_and_gradients[1]) == {"codebooks"}


def test_quantize_with_sinkhorn_changes_only_last_level():
    tokenizer = builders.create_tokenizer(sinkhorn_epsilon=0.003)
    quantization = jax.jit(lambda: create_forward(tokenizer).quantization)()
    distances = [list(oracles.iterate_residuals(latent, CODEBOOKS))[-1][1] for latent in LATENTS]
    last_codes = oracles.compute_sinkhorn_plan(distances).argmax(axis=1)
    assert (last_codes != CODES[:, -1]).any()
    expected_codes = np.column_stack([CODES[:, 0], last_codes])
    np.testing.assert_array_equal(quantization.codes[DISTINCT_INDICES], expected_codes)
    expected_latents = oracles.sum_codewords(expected_codes, CODEBOOKS)
    np.testing.assert_allclose(quantization.latents[DISTINCT_INDICES], expected_latents, atol=1e-6)


def test_preferences_are_equal_after_decoding_one_level_or_all():
    @jax.jit
    def compute_logits_then_preferences():
        forward = create_forward()
        return forward.logits, forward.preferences

    expected = jax.jit(lambda: create_forward().preferences)()
    np.testing.assert_allclose(compute_logits_then_preferences()[1], expected, atol=1e-5)
