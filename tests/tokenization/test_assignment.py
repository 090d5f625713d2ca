"""Tests of the validation of the IDs that a tokenizer returns."""

import numpy as np
import pytest

from soda_jax.errors import SodaError
from soda_jax.layers.weights import Weights
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.assignment import assign_ids
from soda_jax.tokenization.fixed_codes import FixedCodeConfig
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerInputs

CODES = [[0, 3], [2, 1], [0, 3]]


def assign_stub_ids(codes, ids=None):
    """Run `assign_ids` on 3 items with `codebook_size=4`. `ids` overrides collision resolution."""

    class StubTokenizer(Tokenizer):
        def assign_codes(self, inputs):
            return np.array(codes)

        def resolve_collisions(self, codes, inputs):
            return super().resolve_collisions(codes, inputs) if ids is None else np.array(ids)

    tokenizer = StubTokenizer(FixedCodeConfig(levels=2, codebook_size=4), latent_dim=1)
    inputs = TokenizerInputs(np.zeros((3, 1), np.float32), np.arange(3), Mesh.create())
    return assign_ids(Weights.from_module(tokenizer), inputs)


def test_assign_ids_returns_codes_and_ids_with_collision_token():
    assignment = assign_stub_ids(CODES)
    assert assignment.codes.tolist() == CODES
    assert assignment.ids.tolist() == [[0, 3, 0], [2, 1, 0], [0, 3, 1]]


@pytest.mark.parametrize("method", ["assign_codes", "resolve_collisions"])
@pytest.mark.parametrize(
    ("invalid_codes", "message"),
    [
        ([[0, 1], [1, 2], [2, 4]], "codes from 0 to 4; expected 0 <= code < codebook_size=4"),
        ([[0, 1], [1, 2], [2, -1]], "codes from -1 to 2; expected 0 <= code"),
        ([[0, 1], [1, 2], [2, 3.0]], "float64 codes .* expected integers"),
        ([[True, False], [False, True], [True, True]], "bool codes .* expected integers"),
        ([[0, 1], [1, 2]], r"shape \(2, 2\); expected integers of shape \(3, levels\)"),
        ([0, 1, 2], r"shape \(3,\); expected integers of shape \(3, levels\)"),
    ],
)
def test_assign_ids_rejects_invalid_codes(method, invalid_codes, message):
    arguments = [invalid_codes] if method == "assign_codes" else [CODES, invalid_codes]
    with pytest.raises(SodaError, match=f"StubTokenizer returned .*{message}"):
        assign_stub_ids(*arguments)


def test_assign_ids_rejects_duplicate_ids():
    with pytest.raises(SodaError, match=r"StubTokenizer\.resolve_collisions returned duplicate"):
        assign_stub_ids(CODES, ids=CODES)
