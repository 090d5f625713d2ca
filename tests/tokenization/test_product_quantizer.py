"""Tests of optimized product quantization against float64."""

import jax
import numpy as np
import oracles
import pytest
from flax import nnx

from soda_jax.embeddings.whitening import find_distinct_rows
from soda_jax.errors import SodaError
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.product_quantizer import ProductQuantizerConfig
from soda_jax.tokenization.tokenizer import TokenizerInputs


def create_vectors(item_count, dim):
    vectors = np.random.default_rng(0).normal(size=(item_count, dim)) / np.arange(1, dim + 1)
    return vectors.astype(np.float32)


def fit_tokenizer(vectors, **settings):
    inputs = TokenizerInputs(vectors, find_distinct_rows(vectors), Mesh.create())
    tokenizer = ProductQuantizerConfig(**settings).build(vectors.shape[1], nnx.Rngs(0))
    tokenizer.fit(inputs, jax.random.key(0))
    return tokenizer, inputs


def list_groups(tokenizer, vectors):
    """Return each group's parts of `vectors` and its codebooks, in float64."""
    rotation, codebooks = (
        np.asarray(x.get_value(), np.float64) for x in (tokenizer.rotation, tokenizer.codebooks)
    )
    parts = np.split(vectors @ rotation * np.sqrt(len(codebooks)), len(codebooks), axis=1)
    return list(zip(parts, codebooks, strict=True))


def compute_reference_codes(tokenizer, vectors):
    codes = [oracles.compute_codes(*group) for group in list_groups(tokenizer, vectors)]
    return np.stack(codes, axis=-1).reshape(len(vectors), -1)


def test_encode_and_soft_assignments_match_float64():
    vectors = create_vectors(60, 7)
    tokenizer, inputs = fit_tokenizer(vectors, groups=3, levels=2, codebook_size=4)
    expected_codes = compute_reference_codes(tokenizer, vectors)
    np.testing.assert_array_equal(tokenizer.assign_codes(inputs), expected_codes)
    log_p = jax.jit(tokenizer.compute_soft_assignments)(vectors, 0.5)
    for index, group in enumerate(list_groups(tokenizer, vectors)):
        expected = oracles.compute_soft_assignments(*group, 0.5)
        np.testing.assert_allclose(log_p[:, index::3], expected, atol=1e-4)


@pytest.mark.parametrize("dim", [2, 7, 8])
def test_fit_preserves_distances_and_uses_every_code_of_every_group(dim):
    vectors = create_vectors(200, dim)
    tokenizer, _ = fit_tokenizer(vectors, groups=4, codebook_size=4)
    rotation = np.asarray(tokenizer.rotation.get_value())
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(dim), atol=1e-5)
    assert [len(set(codes)) for codes in compute_reference_codes(tokenizer, vectors).T] == [4] * 4


def test_fit_recovers_rotated_product_structure():
    rng = np.random.default_rng(0)
    corners = rng.choice([-1.0, 1.0], (300, 3)) @ np.linalg.qr(rng.normal(size=(3, 3))).Q
    vectors = (corners + rng.normal(0, 0.02, corners.shape)).astype(np.float32)

    def compute_error(rotation_steps):
        tokenizer, _ = fit_tokenizer(
            vectors, groups=3, codebook_size=2, rotation_steps=rotation_steps
        )
        groups = list_groups(tokenizer, vectors)
        return np.mean([np.min((part - books[0].T) ** 2, axis=1) for part, books in groups])

    assert compute_error(20) < 2 * 3 * 0.02**2 < compute_error(0) / 10  # Twice the scaled noise.


@pytest.mark.parametrize("distinct_count", [2, 30])
def test_resolve_collisions_changes_only_duplicates_of_long_ids(distinct_count):
    vectors = np.resize(create_vectors(distinct_count, 5), (600, 5))
    tokenizer, inputs = fit_tokenizer(vectors, groups=9, rotation_steps=2)
    assert np.isfinite(tokenizer.codebooks.get_value()).all()
    codes = np.resize(compute_reference_codes(tokenizer, vectors[:distinct_count]), (600, 9))
    ids = tokenizer.resolve_collisions(codes.astype(np.int32), inputs)
    assert ids.shape == np.unique(ids, axis=0).shape == (600, 9)
    np.testing.assert_array_equal(ids[:distinct_count], codes[:distinct_count])
    np.testing.assert_array_equal(ids[:, :6], codes[:, :6])


def test_collision_tokens_make_every_group_identify_trained_and_new_items():
    vectors = np.resize(create_vectors(40, 5), (50, 5))
    tokenizer, inputs = fit_tokenizer(
        vectors, groups=2, levels=2, codebook_size=8, collision_token=True
    )
    codes = compute_reference_codes(tokenizer, vectors)
    ids = tokenizer.resolve_collisions(codes, inputs)
    ids = np.vstack([ids, tokenizer.assign_new_ids(ids, codes[:3])])
    np.testing.assert_array_equal(ids[:, :4], np.vstack([codes, codes[:3]]))
    assert [len(np.unique(ids[:, group::2], axis=0)) for group in range(2)] == [53, 53]


@pytest.mark.parametrize(("collision_token", "capacity"), [(False, 27), (True, 9)])
def test_check_capacity_rejects_one_item_more_than_ids(collision_token, capacity):
    config = ProductQuantizerConfig(3, 1, 3, collision_token)
    config.check_capacity(capacity)
    with pytest.raises(SodaError, match=r"raise ProductQuantizerConfig\.levels"):
        config.check_capacity(capacity + 1)
