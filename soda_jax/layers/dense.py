"""Position-wise layers: linear maps, RMS normalization and feed-forward networks."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.matmul import matmul
from soda_jax.kernels.reductions import reduce_row_sum
from soda_jax.layers.initializers import create_constant_array, create_scaled_initializer

_FAN_IN_INIT = create_scaled_initializer(1.0, "fan_in", "truncated_normal")
_XAVIER_INIT = create_scaled_initializer(1.0, "fan_avg", "truncated_normal")


class Dense(nnx.Module):
    """A linear layer without bias, with T5X's parameter name and default initializer."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        precision: str,
        rngs: nnx.Rngs,
        kernel_init: Initializer = _FAN_IN_INIT,
    ):
        self.kernel = nnx.Param(kernel_init(rngs.params(), (input_dim, output_dim)))
        self.precision = precision

    def __call__(self, x: Float[Array, "*batch input"]) -> Float[Array, "*batch output"]:
        outputs = matmul(x.reshape(-1, x.shape[-1]), self.kernel[...], self.precision)
        return outputs.reshape(*x.shape[:-1], -1)


class RmsNorm(nnx.Module):
    """T5's layer normalization, which has no mean subtraction and no bias."""

    def __init__(self, width: int):
        self.scale = nnx.Param(create_constant_array(width, 1.0))

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        # A CPU sums the gradient of `scale` five times as fast over one axis as over three.
        rows = x.reshape(-1, x.shape[-1])
        rows *= jax.lax.rsqrt(reduce_row_sum(rows * rows) / x.shape[-1] + 1e-6)
        return (rows * self.scale[...]).reshape(x.shape)


class FeedForward(nnx.Module):
    """The feed-forward block of T5 1.0 (ReLU) or, if `gated`, of T5 1.1 (gated GELU)."""

    def __init__(self, width: int, hidden_dim: int, gated: bool, precision: str, rngs: nnx.Rngs):
        self.gated = gated
        if gated:
            self.wi_0 = Dense(width, hidden_dim, precision, rngs)
            self.wi_1 = Dense(width, hidden_dim, precision, rngs)
        else:
            self.wi = Dense(width, hidden_dim, precision, rngs)
        self.wo = Dense(hidden_dim, width, precision, rngs)

    def __call__(
        self, x: Float[Array, "*batch width"], dropout: Dropout
    ) -> Float[Array, "*batch width"]:
        hidden = jax.nn.gelu(self.wi_0(x)) * self.wi_1(x) if self.gated else jax.nn.relu(self.wi(x))
        return dropout.fold_in("output")(self.wo(dropout(hidden)))


class Mlp(nnx.Module):
    """Linear layers with biases and ReLUs between them. With a single width, the identity."""

    def __init__(self, widths: Sequence[int], rngs: nnx.Rngs):
        self.layers = nnx.List(
            nnx.Linear(
                input_dim,
                output_dim,
                kernel_init=_XAVIER_INIT,
                bias_init=lambda key, shape, dtype: create_constant_array(shape),
                rngs=rngs,
            )
            for input_dim, output_dim in itertools.pairwise(widths)
        )

    def __call__(
        self, x: Float[Array, "*batch input"], precision: str = "float32"
    ) -> Float[Array, "*batch output"]:
        batch_shape, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
        for index, layer in enumerate(self.layers):
            assert layer.bias is not None
            x = matmul(jax.nn.relu(x) if index else x, layer.kernel[...], precision) + layer.bias
        return x.reshape(*batch_shape, -1)
