"""A custom tokenizer: finite scalar quantization (Mentzer et al., 2023, arXiv:2309.15505).

From this directory:

    soda-jax train --import custom_tokenizer --gin_file custom_tokenizer.gin --data DATA --out RUN
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from soda_jax import Quantization, Tokenizer, TokenizerConfig, TokenizerInputs


@dataclasses.dataclass(frozen=True)
class FsqConfig(TokenizerConfig):
    levels: int = 3
    scalars_per_code: int = 4
    bins: int = 4
    """Per scalar."""
    hidden_dim: int = 256

    @property
    def codebook_size(self) -> int:
        return self.bins**self.scalars_per_code

    def build(self, vector_dim: int, rngs: nnx.Rngs) -> Tokenizer:
        return Fsq(self, vector_dim, rngs)


def create_mlp(input_dim: int, hidden_dim: int, output_dim: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.Linear(input_dim, hidden_dim, rngs=rngs),
        jax.nn.relu,
        nnx.Linear(hidden_dim, output_dim, rngs=rngs),
    )


class Fsq(Tokenizer):
    """An autoencoder whose latents are rounded to a fixed grid, so it has no codebook to learn.

    A code is the bin indices of `scalars_per_code` latent scalars, read as digits in base `bins`.
    """

    def __init__(self, config: FsqConfig, vector_dim: int, rngs: nnx.Rngs):
        super().__init__(config, latent_dim=config.levels * config.scalars_per_code)
        self.encoder = create_mlp(vector_dim, config.hidden_dim, self.latent_dim, rngs)
        self.decoder = create_mlp(self.latent_dim, config.hidden_dim, vector_dim, rngs)

    def fit(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        """Standardize the encoder's outputs, so that training starts with every bin in use."""
        outputs = self.encoder(inputs.sample_vectors(10_000))
        last_layer, scale = self.encoder.layers[-1], 1 / outputs.std(axis=0)
        last_layer.kernel[...] *= scale
        last_layer.bias[...] = -outputs.mean(axis=0) * scale

    def compute_latents(self, vectors: Float[Array, "item dim"]) -> Float[Array, "item latent"]:
        return jnp.tanh(self.encoder(vectors))

    def encode(self, vectors: Float[Array, "item dim"]) -> Int[Array, "item level"]:
        return self.quantize(self.compute_latents(vectors), jnp.ones(len(vectors), bool)).codes

    def quantize(
        self, latents: Float[Array, "item latent"], item_mask: Bool[Array, " item"]
    ) -> Quantization:
        bins = self.config.bins
        digits = jnp.clip((latents + 1) / 2 * bins, 0, bins - 1).astype(jnp.int32)
        codes = jnp.sum(self._group_by_level(digits) * self._get_digit_values(), axis=-1)
        rounding_errors = jax.lax.stop_gradient(self._get_bin_centres(digits) - latents)
        return Quantization(codes, latents + rounding_errors)

    def reconstruct(self, latents: Float[Array, "item latent"]) -> Float[Array, "item dim"]:
        return self.decoder(latents)

    def compute_soft_assignments(
        self, latents: Float[Array, "item latent"], temperature: float
    ) -> Float[Array, "item level code"]:
        """Optional: this lets SODA's loss use the tokenizer."""
        codes = jnp.arange(self.config.codebook_size)[:, None]
        grid = self._get_bin_centres(codes // self._get_digit_values() % self.config.bins)
        distances = jnp.sum((self._group_by_level(latents)[:, :, None] - grid) ** 2, axis=-1)
        return jax.nn.log_softmax(-distances / temperature)

    def _group_by_level(self, scalars: Array) -> Array:
        return scalars.reshape(len(scalars), self.config.levels, self.config.scalars_per_code)

    def _get_digit_values(self) -> Int[Array, " scalar"]:
        return self.config.bins ** jnp.arange(self.config.scalars_per_code)

    def _get_bin_centres(self, digits: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        return (2 * digits + 1) / self.config.bins - 1
