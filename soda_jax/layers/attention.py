"""T5's attention, with T5X's parameter names and initializers."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.matmul import compute_inner_products, materialize, matmul
from soda_jax.kernels.reductions import reduce_row_sum, softmax
from soda_jax.layers.dense import Dense
from soda_jax.layers.initializers import create_scaled_initializer


class KeyValues(NamedTuple):
    keys: Float[Array, "*batch key head dim"]
    values: Float[Array, "*batch key head dim"]


class UnprojectedStates(NamedTuple):
    """Replaces `KeyValues` when projecting the queries is cheaper than projecting the states."""

    states: Float[Array, "row key width"]
    dropout_mask: Float[Array, "row key head"]
    """Multiplies the attention weights."""


class Attention(nnx.Module):
    def __init__(self, width: int, head_count: int, head_dim: int, precision: str, rngs: nnx.Rngs):
        inner_width = head_count * head_dim
        kernel_init = create_scaled_initializer(1.0, "fan_in", "normal")
        # T5 folds the usual 1 / sqrt(head_dim) into the initial scale of the query kernel.
        query_init = create_scaled_initializer(1.0 / head_dim, "fan_in", "normal")
        self.query = Dense(width, inner_width, precision, rngs, query_init)
        self.key = Dense(width, inner_width, precision, rngs, kernel_init)
        self.value = Dense(width, inner_width, precision, rngs, kernel_init)
        self.out = Dense(inner_width, width, precision, rngs, kernel_init)
        self.head_count = head_count
        self.precision = precision

    def _split_heads(self, x: Float[Array, "*batch inner"]) -> Float[Array, "*batch head dim"]:
        return x.reshape(*x.shape[:-1], self.head_count, -1)

    def _project_output(self, x: Float[Array, "*batch head dim"]) -> Float[Array, "*batch width"]:
        return self.out(x.reshape(*x.shape[:-2], -1))

    def _create_dropout_mask(
        self, x: Float[Array, "*key width"], dropout: Dropout
    ) -> Float[Array, "*key head"]:
        """Create the mask for the attention weights, which all queries share, as in T5X."""
        ones = jnp.ones((*x.shape[:-1], self.head_count))
        mask = dropout.fold_in("weights").share_across(None)(ones)
        return mask if dropout.seed is None else materialize(mask)

    def project_key_values(
        self, x: Float[Array, "*batch key width"], dropout: Dropout
    ) -> KeyValues:
        """Project `x` to keys and values, with attention dropout applied to the values."""
        keys, values = self._split_heads(self.key(x)), self._split_heads(self.value(x))
        return KeyValues(keys, values * self._create_dropout_mask(x, dropout)[..., None])

    def build_memory(
        self, query_count: int | None, x: Float[Array, "row key width"], dropout: Dropout
    ) -> KeyValues | UnprojectedStates:
        """Return the form of `x` that needs fewer FLOPs for `query_count` queries per row.

        If `query_count` is None, meaning unbounded, the result is always `KeyValues`.
        """
        (_, key_count, width), head_dim = x.shape, self.key.kernel.shape[1] // self.head_count
        if query_count:
            unprojected_cost = query_count * width * (head_dim + key_count)
            projected_cost = key_count * head_dim * (width + query_count)
            if unprojected_cost < projected_cost:
                return UnprojectedStates(x, self._create_dropout_mask(x, dropout))
        return self.project_key_values(x, dropout)

    def __call__(
        self,
        x: Float[Array, "row query width"],
        memory: KeyValues | UnprojectedStates,
        bias: Float[Array, "#row #head #query key"],
    ) -> Float[Array, "row query width"]:
        queries = self._split_heads(self.query(x))
        if isinstance(memory, UnprojectedStates):
            return self._project_output(self._attend_to_states(queries, memory, bias))
        queries, keys, values = (array.swapaxes(1, 2) for array in (queries, *memory))
        weights = softmax(compute_inner_products(queries, keys, self.precision) + bias)
        return self._project_output(matmul(weights, values, self.precision).swapaxes(1, 2))

    def _attend_to_states(
        self,
        queries: Float[Array, "row query head dim"],
        memory: UnprojectedStates,
        bias: Float[Array, "#row #head #query key"],
    ) -> Float[Array, "row query head dim"]:
        """Reassociate both projections: `q (xK)^T = (qK^T) x^T` and `w (xV) = (wx) V`."""
        row_count, query_count, head_count, head_dim = queries.shape
        (states, dropout_mask), precision = memory, self.precision
        key_kernel, value_kernel = (
            self._split_heads(layer.kernel[...]).swapaxes(0, 1) for layer in (self.key, self.value)
        )

        def swap_leading_axes(new_leading_size: int, x: Array) -> Array:
            """Convert between the shapes "head row*query width" and "row head*query width"."""
            swapped = x.reshape(len(x), new_leading_size, query_count, -1).swapaxes(0, 1)
            return jax.lax.collapse(swapped, 1, 3)

        state_queries = compute_inner_products(
            queries.reshape(-1, head_count, head_dim).swapaxes(0, 1), key_kernel, precision
        )
        logits = compute_inner_products(
            swap_leading_axes(row_count, state_queries), states, precision
        )
        weights = softmax(logits.reshape(row_count, head_count, query_count, -1) + bias)
        weights *= dropout_mask.mT[:, :, None]
        pooled_states = matmul(weights.reshape(logits.shape), states, precision)
        outputs = matmul(swap_leading_axes(head_count, pooled_states), value_kernel, precision)
        return outputs.swapaxes(0, 1).reshape(queries.shape)

    def attend_to_cache(
        self,
        x: Float[Array, "*batch query width"],
        cache: Sequence[KeyValues],
        bias: Float[Array, "head query key"],
    ) -> Float[Array, "*batch query width"]:
        """Attend to the few decoding steps of a semantic ID, given as one `KeyValues` per step.

        An unrolled loop is faster than matrix products this small, and a list grows without a copy.
        """
        queries = self._split_heads(self.query(x))
        logits = [
            reduce_row_sum(queries * step.keys)[..., 0] + step_bias
            for step, step_bias in zip(cache, bias.T, strict=True)
        ]
        weights = jax.nn.softmax(jnp.stack(logits), axis=0)[..., None]
        terms = (weight * step.values for step, weight in zip(cache, weights, strict=True))
        return self._project_output(functools.reduce(jnp.add, terms))
