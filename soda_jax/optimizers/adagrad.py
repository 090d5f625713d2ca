"""Adagrad (Duchi et al., 2011), which trains TIGER's tokenizer."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from soda_jax.optimizers.base import Optimizer


class Adagrad(Optimizer):
    """Adagrad at a constant rate: `-learning_rate * g / sqrt(initial_accumulator + sum g^2)`."""

    learning_rate: float = 0.4
    initial_accumulator: float = 0.1
    """Optax's default. At 0, the first step moves every weight by `learning_rate`."""

    def get_learning_rate(
        self, step: Int[Array, ""], step_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        return jnp.asarray(self.learning_rate)

    def create_update_rule(self, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
        return optax.adagrad(learning_rate, self.initial_accumulator)
