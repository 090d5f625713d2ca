"""Users' modules may hold arrays that are not parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import SIZES, build_item_batch, copy_to_device, create_catalogue
from flax import nnx

from soda_jax import Quantization, SodaError, Tokenizer, TokenizerConfig
from soda_jax.config.schedule import Phase
from soda_jax.layers.weights import Weights
from soda_jax.objectives.tiger import Reconstruction
from soda_jax.optimizers.adamw import AdamW
from soda_jax.training.steps import Objective, create_train_state, run_tokenizer_step


class ScalingTokenizer(Tokenizer):
    def __init__(self):
        super().__init__(TokenizerConfig(), SIZES.vector_dim)
        self.scale = nnx.Param(jnp.full(SIZES.vector_dim, 3.0))
        self.offset = nnx.Variable(jnp.ones(SIZES.vector_dim))
        self.permutation = jnp.arange(SIZES.vector_dim)[::-1]

    def quantize(self, latents, item_mask):
        return Quantization(jnp.zeros((len(latents), 1), int), latents)

    def reconstruct(self, latents):
        return (latents * self.scale + self.offset)[:, self.permutation]


def test_step_updates_only_parameters():
    weights = Weights.from_module(ScalingTokenizer())
    phase = Phase((Reconstruction(),), AdamW(0.1, weight_decay=0.5))
    objective = Objective.from_phase(phase, 10)
    batch = build_item_batch(np.arange(8))
    state, catalogue = create_train_state(weights, phase.optimizer), create_catalogue()
    state, _ = jax.jit(run_tokenizer_step)(state, None, copy_to_device(catalogue), objective, batch)
    changed = {
        name for name, x in state.weights.arrays.items() if (x != weights.arrays[name]).any()
    }
    assert (changed, set(weights.arrays)) == ({"scale"}, {"scale", "offset", "permutation"})


def test_from_module_rejects_random_state():
    with pytest.raises(SodaError, match="random state"):
        Weights.from_module(nnx.Dropout(0.1, rngs=nnx.Rngs(0)))
