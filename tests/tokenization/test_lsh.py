"""Tests of the locality-sensitive hashing tokenizer."""

import jax
import numpy as np
from flax import nnx

from soda_jax.layers.weights import Weights
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.assignment import assign_ids, mutate_tokenizer
from soda_jax.tokenization.lsh import LshConfig
from soda_jax.tokenization.tokenizer import TokenizerInputs


def test_encode_bit_difference_rate_is_proportional_to_angle():
    angles = np.array([0, 0.3, 1.5, np.pi])
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]) * [[1], [5], [0.1], [2]]
    tokenizer = LshConfig(levels=500, codebook_size=256).build(2, nnx.Rngs(0))
    codes = np.asarray(jax.jit(tokenizer.encode)(vectors))
    difference_rates = np.bitwise_count(codes ^ codes[0]).mean(axis=1) / 8
    np.testing.assert_allclose(difference_rates, angles / np.pi, atol=0.03)


def test_encode_after_reloading_gives_new_vector_codes_of_equal_trained_vector():
    config, mesh = LshConfig(levels=3, codebook_size=16, seed=5), Mesh.create()
    vectors = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float32)
    inputs = TokenizerInputs(vectors, np.arange(50), mesh, seed=7)
    trained = mutate_tokenizer(
        Weights.from_module(config.build(6, nnx.Rngs(1))),
        lambda tokenizer: tokenizer.fit(inputs, jax.random.key(2)),
        mesh,
    )
    trained_codes = assign_ids(trained, inputs).codes
    assert len(np.unique(trained_codes, axis=0)) > 40

    abstract = Weights.create_abstract(lambda rngs: config.build(6, rngs))
    reloaded = abstract.load_arrays(trained.arrays, "trained").to_module()
    items = np.arange(50)[::-3]
    new_codes = reloaded.encode_in_chunks(vectors[items], mesh)
    np.testing.assert_array_equal(new_codes, trained_codes[items])
