"""Tests of the T5 layers against recorded T5X outputs."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import FIXTURES, create_random_weights

from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.attention import Attention, KeyValues, UnprojectedStates
from soda_jax.layers.t5 import T5, T5Config, compute_mask_bias
from soda_jax.layers.weights import Weights


def extract_arrays(recording, prefix):
    """Return the arrays under `prefix`, with T5X names converted to attribute paths."""
    return {
        re.sub(r"layers_(\d)", r"layers.\1", name.removeprefix(prefix)).replace("/", "."): array
        for name, array in recording.items()
        if name.startswith(prefix)
    }


@pytest.mark.parametrize(
    ("query_count", "memory_type"), [(None, KeyValues), (1, UnprojectedStates)]
)
@pytest.mark.parametrize("name", ["relu_tied", "gated_untied"])
def test_t5_logits_and_gradients_match_t5x(name, query_count, memory_type):
    recording = dict(np.load(FIXTURES / f"{name}.npz"))
    t5x_config = json.loads(str(recording["config"]))
    size_keys = (
        "emb_dim",
        "num_heads",
        "head_dim",
        "mlp_dim",
        "num_encoder_layers",
        "num_decoder_layers",
    )
    config = T5Config(
        *map(t5x_config.get, size_keys),
        "gelu" in t5x_config["mlp_activations"],
        t5x_config["logits_via_embedding"],
        precision="float32",
    )
    abstract_weights = Weights.create_abstract(
        lambda rngs: T5(config, t5x_config["vocab_size"], rngs)
    )
    weights = abstract_weights.load_arrays(extract_arrays(recording, "params/"), name)
    tokens = recording["encoder_input_tokens"]

    def compute_loss(weights):
        t5, attention_mask = weights.to_module(), (tokens > 0)[:, None]
        encoded = t5.encoder(t5.token_embedder(tokens), attention_mask, Dropout())
        memory = t5.decoder.build_memory(
            encoded, compute_mask_bias(attention_mask), Dropout(), query_count
        )
        assert isinstance(memory.layers[0], memory_type)
        decoded, _ = t5.decoder(
            t5.token_embedder(recording["decoder_input_tokens"][:, None]), memory, Dropout()
        )
        logits = t5.compute_logits(decoded[:, 0], slice(None))
        log_likelihoods = jnp.take_along_axis(
            jax.nn.log_softmax(logits), recording["decoder_target_tokens"][..., None], -1
        )
        return -log_likelihoods.sum(), (encoded, logits)

    (value, (encoded, logits)), gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(
        weights
    )
    tolerances = {"atol": 1e-4, "rtol": 0}
    np.testing.assert_allclose(encoded[tokens > 0], recording["encoded"][tokens > 0], **tolerances)
    np.testing.assert_allclose(logits, recording["logits"], **tolerances)
    np.testing.assert_allclose(value, recording["loss"], **tolerances)
    expected = extract_arrays(recording, "grads/")
    assert gradients.arrays.keys() == expected.keys()
    for path, gradient in expected.items():
        np.testing.assert_allclose(gradients.arrays[path], gradient, err_msg=path, **tolerances)


@pytest.fixture(scope="module")
def attention():
    return create_random_weights(lambda rngs: Attention(8, 3, 4, "float32", rngs)).to_module()


def test_attention_applies_same_dropout_to_both_memory_types(attention):
    rng = np.random.default_rng(0)
    x, states, bias = (rng.normal(size=shape) for shape in ((2, 2, 8), (2, 9, 8), (2, 3, 2, 9)))
    dropout = Dropout.from_key(0.4, jax.random.key(0))
    unprojected, projected = (
        attention.build_memory(2, states, dropout),
        attention.project_key_values(states, dropout),
    )
    assert not unprojected.dropout_mask.all()
    np.testing.assert_allclose(
        attention(x, unprojected, bias), attention(x, projected, bias), atol=1e-5
    )


def test_build_memory_projects_states_for_many_queries(attention):
    assert isinstance(attention.build_memory(9, np.ones((2, 9, 8)), Dropout()), KeyValues)


def test_t5_default_config_has_published_parameter_count():
    abstract_weights = Weights.create_abstract(lambda rngs: T5(T5Config(), 3025, rngs))
    assert sum(array.size for array in abstract_weights.arrays.values()) == 4_846_848
