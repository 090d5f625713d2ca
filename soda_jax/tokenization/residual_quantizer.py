"""Residual quantization with a codebook for each level: the base of the built-in tokenizers."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float, Int

from soda_jax.kernels.quantization import compute_soft_assignments, quantize_residuals
from soda_jax.kernels.sinkhorn import assign_balanced_codes
from soda_jax.layers.initializers import create_constant_array
from soda_jax.tokenization.tokenizer import Quantization, Tokenizer, TokenizerConfig


class ResidualQuantizer(Tokenizer):
    """Each level takes the codeword nearest to the residual of the levels before it.

    A subclass fills `codebooks` in `fit`. With a `sinkhorn_epsilon` above 0, training balances the
    last level's codes over each batch.
    """

    def __init__(
        self, config: TokenizerConfig, levels: int, latent_dim: int, sinkhorn_epsilon: float = 0.0
    ):
        super().__init__(config, latent_dim)
        self.sinkhorn_epsilon = sinkhorn_epsilon
        self.codebooks = nnx.Param(
            create_constant_array((levels, config.codebook_size, latent_dim))
        )

    def _set_codebooks(self, codebooks: Float[np.ndarray, "level code latent"]) -> None:
        """Replace the array, since assigning to `self.codebooks[...]` would compile a scatter."""
        self.codebooks.set_value(jax.device_put(codebooks.astype(np.float32)))

    def encode(self, vectors: Float[Array, "item dim"]) -> Int[Array, "item level"]:
        return quantize_residuals(self.compute_latents(vectors), self.codebooks[...]).codes

    def quantize(
        self, latents: Float[Array, "item latent"], item_mask: Bool[Array, " item"]
    ) -> Quantization:
        codebooks = self.codebooks[...]
        codes, residuals, codewords, logits = quantize_residuals(latents, codebooks)
        if self.sinkhorn_epsilon:
            squared_norms = jnp.sum(residuals[:, -1] ** 2, axis=-1, keepdims=True)
            distances = stop_gradient(squared_norms - logits[:, -1])
            last_codes = assign_balanced_codes(distances, item_mask, self.sinkhorn_epsilon)
            codes = codes.at[:, -1].set(last_codes)
            codewords = codewords.at[:, -1].set(codebooks[-1, last_codes])
        return Quantization(
            codes,
            latents + stop_gradient(jnp.sum(codewords, axis=1) - latents),
            jnp.sum((stop_gradient(residuals) - codewords) ** 2, axis=(1, 2)),
            jnp.sum((residuals - stop_gradient(codewords)) ** 2, axis=(1, 2)),
        )

    def reconstruct(self, latents: Float[Array, "item latent"]) -> Float[Array, "item dim"]:
        return latents

    def compute_soft_assignments(
        self, latents: Float[Array, "item latent"], temperature: Float[Array, ""] | float
    ) -> Float[Array, "item level code"]:
        return compute_soft_assignments(latents, self.codebooks[...], temperature)
