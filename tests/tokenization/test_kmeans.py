"""Tests of fitting and assigning k-means codes on the host."""

import jax
import numpy as np
import pytest
from builders import record_compilations
from flax import nnx

from soda_jax.layers.weights import Weights
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.assignment import assign_ids, mutate_tokenizer
from soda_jax.tokenization.kmeans import KMeansTokenizer
from soda_jax.tokenization.rq_vae import RqVaeConfig
from soda_jax.tokenization.tokenizer import TokenizerInputs

# The last 10 items are duplicates.
VECTORS = np.random.default_rng(0).normal(size=(90, 6)).astype(np.float32)[np.arange(100) % 90]


def create_inputs():
    return TokenizerInputs(VECTORS, np.arange(90), Mesh.create())


@pytest.mark.parametrize(
    ("layers", "expected_programs"), [((), []), ((5,), ["jit(_compute_latents)"])]
)
def test_assign_ids_matches_encode_and_compiles_only_the_encoder(layers, expected_programs):
    inputs, key = create_inputs(), jax.random.key(0)
    tokenizer = Weights.from_module(RqVaeConfig(layers, 2, 8).build(6, nnx.Rngs(0)))
    with record_compilations() as names:
        tokenizer = mutate_tokenizer(tokenizer, lambda x: x.fit(inputs, key), inputs.mesh)
        tokenizer = mutate_tokenizer(
            tokenizer, lambda x: x.restart_dead_codes(inputs, key), inputs.mesh
        )
        codes = assign_ids(tokenizer, inputs).codes
    assert names == expected_programs
    expected = tokenizer.to_module().encode_in_chunks(VECTORS, inputs.mesh)
    np.testing.assert_array_equal(codes, expected)


def test_assign_codes_calls_overridden_encode():
    class SignTokenizer(KMeansTokenizer):
        def encode(self, vectors):
            return 1 * (vectors[:, :2] > 0)

    codes = SignTokenizer(RqVaeConfig((), 2, 8), 6).assign_codes(create_inputs())
    np.testing.assert_array_equal(codes, VECTORS[:, :2] > 0)
