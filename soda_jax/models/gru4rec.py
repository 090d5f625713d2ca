"""GRU4Rec (Hidasi et al., 2016, arXiv:1511.06939): gated recurrent units over item embeddings."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from soda_jax.data.batches import Batch
from soda_jax.errors import require_positive
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.dense import Dense, RmsNorm
from soda_jax.layers.initializers import create_constant_array
from soda_jax.models.backbone import BackboneConfig
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.item_table import ItemTableBackbone
from soda_jax.runtime.precision import check_precision


@dataclasses.dataclass(frozen=True)
class Gru4RecConfig(BackboneConfig):
    width: int = 64
    """Of the item embeddings, which sets the cost of the softmax."""
    state_dim: int = 128
    layers: int = 1
    max_history: int = 20
    precision: str = "auto"

    one_pass = True
    uses_semantic_ids: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "width", "state_dim", "layers", "max_history")
        check_precision(self.precision)

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> Gru4Rec:
        return Gru4Rec(self, sizes, rngs)


class GruLayer(nnx.Module):
    """`h' = z h + (1 - z) tanh(W x + b + r U h)`, for the reset gate `r` and the update gate `z`.

    Applying `r` after `U` lets one product per step serve the gates and the candidate.
    """

    def __init__(self, input_dim: int, state_dim: int, precision: str, rngs: nnx.Rngs):
        self.input = Dense(input_dim, 3 * state_dim, precision, rngs)
        self.recurrent = Dense(state_dim, 3 * state_dim, precision, rngs)
        self.bias = nnx.Param(create_constant_array(3 * state_dim))
        self.state_dim = state_dim

    def __call__(
        self, x: Float[Array, "slot row input"], start_mask: Bool[Array, "slot row"]
    ) -> Float[Array, "slot row state"]:
        def update_state(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            projected, is_start = inputs
            state = jnp.where(is_start[:, None], 0, state)
            reset_x, update_x, candidate_x = jnp.split(projected, 3, axis=-1)
            reset_h, update_h, candidate_h = jnp.split(self.recurrent(state), 3, axis=-1)
            candidate = jnp.tanh(candidate_x + jax.nn.sigmoid(reset_x + reset_h) * candidate_h)
            state = candidate + jax.nn.sigmoid(update_x + update_h) * (state - candidate)
            return state, state

        # One product for all slots, which leaves only the recurrent one in the scan.
        projected = self.input(x) + self.bias[...]
        initial_state = jnp.zeros((x.shape[1], self.state_dim))
        return jax.lax.scan(update_state, initial_state, (projected, start_mask))[1]


class Gru4Rec(ItemTableBackbone):
    """One scan covers all the histories of a row, since each starts from a state of 0."""

    def __init__(self, config: Gru4RecConfig, sizes: CatalogueSizes, rngs: nnx.Rngs):
        super().__init__(config, sizes, config.width, rngs)
        width, state_dim, precision = config.width, config.state_dim, config.precision
        self.layers = nnx.List(
            GruLayer(state_dim if index else width, state_dim, precision, rngs)
            for index in range(config.layers)
        )
        self.output = Dense(state_dim, width, precision, rngs)
        self.output_norm = RmsNorm(width)

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> Float[Array, "row target width"]:
        start_mask = jnp.diff(batch.segments, axis=1, prepend=0) != 0
        x = self.embed_inputs(batch.items)
        for index, layer in enumerate(self.layers):
            # Dropout masks must be row-major, so that a mesh's padding rows do not shift them.
            x = layer(dropout.fold_in(index)(x).swapaxes(0, 1), start_mask.T).swapaxes(0, 1)
        states = jnp.take_along_axis(x, batch.target_slots[..., None], axis=1)
        return dropout.fold_in("final")(self.output_norm(self.output(states)))
