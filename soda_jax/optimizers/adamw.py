"""AdamW (Loshchilov and Hutter, 2019) with a cosine schedule."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from soda_jax.optimizers.base import Optimizer


class AdamW(Optimizer):
    """AdamW with a linear warmup and a cosine decay to zero."""

    weight_decay: float = 0.0
    warmup: float = 0.0
    """Warmup length as a fraction of the stage's steps."""

    def get_learning_rate(
        self, step: Int[Array, ""], step_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        warmup_factor = jnp.minimum((step + 1) / jnp.maximum(self.warmup * step_count, 1), 1)
        return self.learning_rate * warmup_factor * (1 + jnp.cos(jnp.pi * step / step_count)) / 2

    def create_update_rule(self, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
        return optax.adamw(learning_rate, weight_decay=self.weight_decay)
