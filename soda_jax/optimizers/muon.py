"""Muon (Jordan et al., 2024) with a running average of the weights."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, Int

from soda_jax.kernels.orthogonalization import orthogonalize
from soda_jax.optimizers.base import Arrays, Optimizer
from soda_jax.runtime.mesh import map_sharded_matrices
from soda_jax.runtime.precision import check_precision

# The RMS of a typical Adam update. Scaling Muon's updates to it lets both share a learning rate.
_UPDATE_RMS = 0.2


class Muon(Optimizer):
    """Muon for kernels and Adam for other weights, with weight averaging.

    The learning rate does not depend on the run's length. Every epoch therefore yields a usable
    model, and early stopping can end the run at any epoch.
    """

    learning_rate: float = 0.012
    """Relative to the initial RMS of an array, which varies by a factor of 90 within T5."""
    weight_decay: float = 0.02
    """Applies to matrices only."""
    warmup_steps: int = 100
    averaging: float = 0.15
    """Approximate averaging window as a fraction of the steps so far. 0 disables averaging."""
    precision: str = struct.field(pytree_node=False, default="auto")
    """Operand precision of the matrix products in the orthogonalization."""
    decay_start: int = struct.field(pytree_node=False, default=0, metadata={"digest_omits": 0})
    """After this many steps, the rate falls as `1 / sqrt(step)`. 0 keeps it constant."""

    def __post_init__(self) -> None:
        check_precision(self.precision)

    def get_learning_rate(
        self, step: Int[Array, ""], step_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        rate = self.learning_rate * jnp.minimum((step + 1) / jnp.maximum(self.warmup_steps, 1), 1)
        if not self.decay_start:
            return rate
        return rate * jax.lax.rsqrt(jnp.maximum((step + 1) / self.decay_start, 1))

    def create_update_rule(self, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
        def label_arrays(arrays: Arrays) -> dict[str, str]:
            return {name: "kernel" if name.endswith("kernel") else "other" for name in arrays}

        def get_decay_mask(arrays: Arrays) -> dict[str, bool]:
            return {name: array.ndim > 1 for name, array in arrays.items()}

        muon = optax.chain(
            optax.trace(0.95, nesterov=True),
            optax.stateless(lambda momenta, _: _orthogonalize_momenta(momenta, self.precision)),
        )
        adam = optax.scale_by_adam(b2=0.99, nesterov=True)
        return optax.chain(
            optax.partition({"kernel": muon, "other": adam}, label_arrays),
            _scale_by_initial_rms(),
            optax.add_decayed_weights(self.weight_decay, get_decay_mask),
            optax.scale(-learning_rate),
            _track_weight_average(self.averaging),
        )

    def get_final_weights(self, arrays: Arrays, state: optax.OptState) -> Arrays:
        return optax.tree.get(state, "average")


def _orthogonalize_momenta(momenta: Arrays, precision: str) -> Arrays:
    """Orthogonalize matrices of equal shape as one stack, sharded over the devices.

    Processing them individually, as `optax.contrib.muon` does, takes about a thousand small matrix
    products on every device for T5.
    """
    matrices, structure = jax.tree.flatten(momenta)
    wide_matrices = [
        matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T for matrix in matrices
    ]
    indices_by_shape = collections.defaultdict(list)
    for index, matrix in enumerate(wide_matrices):
        indices_by_shape[matrix.shape].append(index)
    for (_, column_count), indices in indices_by_shape.items():
        stack = jnp.stack([wide_matrices[index] for index in indices])
        stack = map_sharded_matrices(functools.partial(orthogonalize, precision=precision), stack)
        stack *= _UPDATE_RMS * column_count**0.5
        for index, matrix in zip(indices, stack, strict=True):
            matrices[index] = matrix if matrix.shape == matrices[index].shape else matrix.T
    return jax.tree.unflatten(structure, matrices)


def _scale_by_initial_rms() -> optax.GradientTransformation:
    def compute_rms(arrays: Arrays) -> Arrays:
        # Without a lower bound, a zero-initialized array would never be updated.
        return jax.tree.map(lambda x: jnp.maximum(jnp.sqrt(jnp.mean(x * x)), 0.01), arrays)

    return optax.GradientTransformation(
        compute_rms, lambda updates, scales, arrays=None: (optax.tree.mul(updates, scales), scales)
    )


class _AverageState(NamedTuple):
    # Checkpoints store these field names.
    steps: Int[Array, ""]
    average: Arrays


def _track_weight_average(window_fraction: float) -> optax.GradientTransformation:
    """Track a polynomial-decay average (Shamir and Zhang, 2013) without changing the updates."""

    def initialize_state(arrays: Arrays) -> _AverageState:
        return _AverageState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(arrays))

    def update_average(
        updates: Arrays, state: _AverageState, arrays: Arrays
    ) -> tuple[Arrays, _AverageState]:
        updated_arrays = optax.apply_updates(arrays, updates)
        step_size = 1 / (1 + window_fraction * state.steps)
        average = optax.incremental_update(updated_arrays, state.average, step_size)
        return updates, _AverageState(state.steps + 1, average)

    return optax.GradientTransformation(initialize_state, update_average)
