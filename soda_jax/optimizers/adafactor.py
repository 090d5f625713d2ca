"""Adafactor (Shazeer and Stern, 2018) with T5X's schedule."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from soda_jax.optimizers.base import Optimizer


class Adafactor(Optimizer):
    """Adafactor with a constant learning rate followed by an inverse square root decay."""

    learning_rate: float = 0.01
    """Relative to the scale of the parameter, so values do not transfer to AdamW."""
    constant_steps: int = 10_000
    """Steps before the decay starts."""

    def get_learning_rate(
        self, step: Int[Array, ""], step_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        decay_factor = jnp.sqrt(self.constant_steps / jnp.maximum(step, self.constant_steps))
        return self.learning_rate * decay_factor

    def create_update_rule(self, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
        return optax.adafactor(learning_rate)
