"""Residual k-means on the item vectors."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from soda_jax.kernels.balanced_kmeans import find_bounded_codes, fit_balanced_kmeans
from soda_jax.kernels.kmeans import find_residual_codes, fit_residual_kmeans, restart_dead_codes
from soda_jax.runtime.cluster import broadcast_from_leader
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.tokenization.last_codes import assign_unique_last_codes
from soda_jax.tokenization.residual_quantizer import ResidualQuantizer
from soda_jax.tokenization.tokenizer import TokenizerInputs

if TYPE_CHECKING:
    from soda_jax.tokenization.rq_vae import RqVaeConfig

_SAMPLES_PER_CODE = 128
# Up to this many items, the host quantizes a catalogue in less time than compiling `encode` takes.
_MAX_HOST_ITEMS = 2**15


class KMeansTokenizer(ResidualQuantizer):
    """Fits its codebooks to one sample of the catalogue, so that every mesh gives the same."""

    if TYPE_CHECKING:  # NNX evaluates class annotations.
        config: RqVaeConfig

    def __init__(self, config: RqVaeConfig, latent_dim: int):
        super().__init__(config, config.levels, latent_dim, config.sinkhorn_epsilon)

    def _sample_latents(self, inputs: TokenizerInputs) -> Float[np.ndarray, "sample latent"]:
        max_count = _SAMPLES_PER_CODE * self.config.codebook_size
        if len(inputs.vectors) > max_count:
            return self.compute_latents_in_chunks(inputs.sample_vectors(max_count), inputs.mesh)
        # Encoding duplicates too gives the shape that is compiled for the whole catalogue anyway.
        latents = self.compute_latents_in_chunks(inputs.vectors, inputs.mesh)
        return dataclasses.replace(inputs, vectors=latents).sample_vectors(max_count)

    def fit(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        config, latents = self.config, self._sample_latents(inputs)
        arguments = latents, config.levels, config.codebook_size, key
        if config.max_siblings:
            self._set_codebooks(fit_balanced_kmeans(*arguments))
        else:
            self._set_codebooks(fit_residual_kmeans(*arguments, balanced=config.balanced_start))

    def restart_dead_codes(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        latents = self._sample_latents(inputs)
        self._set_codebooks(restart_dead_codes(latents, self.codebooks.get_value(), key))

    def assign_codes(self, inputs: TokenizerInputs) -> Int[np.ndarray, "item level"]:
        overrides_encode = type(self).encode is not ResidualQuantizer.encode
        max_siblings = min(self.config.max_siblings, self.config.codebook_size)
        if overrides_encode or (len(inputs.vectors) > _MAX_HOST_ITEMS and not max_siblings):
            return super().assign_codes(inputs)
        latents = self.compute_latents_in_chunks(inputs.vectors, inputs.mesh)
        codebooks = copy_to_host(self.codebooks.get_value())
        if max_siblings:
            return broadcast_from_leader(find_bounded_codes(latents, codebooks, max_siblings))
        return broadcast_from_leader(find_residual_codes(latents, codebooks))

    def resolve_collisions(
        self, codes: Int[np.ndarray, "item level"], inputs: TokenizerInputs
    ) -> Int[np.ndarray, "item id_level"]:
        if self.config.collision_token:
            return super().resolve_collisions(codes, inputs)
        latents = self.compute_latents_in_chunks(inputs.vectors, inputs.mesh)
        return assign_unique_last_codes(codes, latents, copy_to_host(self.codebooks.get_value()))
