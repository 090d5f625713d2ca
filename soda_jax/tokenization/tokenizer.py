"""The protocol of a tokenizer, which maps item vectors to semantic IDs."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from soda_jax.layers.weights import Weights
from soda_jax.runtime.compilation import map_in_chunks
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.semantic_ids import allocate_free_ids, append_collision_token


@dataclasses.dataclass(frozen=True)
class TokenizerInputs:
    """The catalogue that a tokenizer is fitted on, as host arrays."""

    vectors: Float[np.ndarray, "item dim"]
    """Whitened item vectors, with a mean squared norm of 1. They may be memory-mapped."""
    distinct_items: Int[np.ndarray, " distinct"]
    """The first item with each distinct vector."""
    mesh: Mesh
    seed: int = 0
    imported_codes: Int[np.ndarray, "item level"] | None = None
    """The codes that the dataset was prepared with, if any."""

    @cached_property
    def _shuffled_items(self) -> Int[np.ndarray, " distinct"]:
        return np.random.default_rng(self.seed).permutation(self.distinct_items)

    def sample_vectors(self, max_count: int) -> Float[np.ndarray, "sample dim"]:
        """Return up to `max_count` distinct vectors. The sample depends only on `seed`."""
        return self.vectors[self._shuffled_items[:max_count]]


class Quantization(NamedTuple):
    """The result of `Tokenizer.quantize`."""

    codes: Int[Array, "item level"]
    latents: Float[Array, "item latent"]
    """The quantized latents, with a straight-through gradient to the unquantized ones."""
    codebook_error: Float[Array, " item"] | float = 0.0
    """The term of `Reconstruction` that trains the codebooks."""
    commitment_error: Float[Array, " item"] | float = 0.0
    """The term that `Reconstruction.commitment` weights."""


class TokenizerConfig:
    """A value of `Recipe.tokenizer`. Subclass it as a frozen dataclass, and define `build`.

    A run stores the class's name and its fields, which must be numbers, strings, booleans, None,
    tuples or frozen dataclasses.

    Attributes:
        codebook_size: Codes at every level are in `range(codebook_size)`.
        is_trainable: Whether losses train the tokenizer. If not, pretraining and alternation are
            skipped.
    """

    codebook_size: int
    is_trainable: ClassVar[bool] = True

    def build(self, vector_dim: int, rngs: nnx.Rngs) -> Tokenizer:
        """Create the tokenizer.

        Args:
            vector_dim: The dimension of the item vectors.
            rngs: The source of initial weights.

        Returns:
            A tokenizer whose array shapes depend only on this config and `vector_dim`.
        """
        raise NotImplementedError

    def shrink_to_catalogue(self, item_count: int) -> Self:
        """Return the config for `item_count` items under `Recipe.shrink_ids`."""
        return self

    def check_capacity(self, item_count: int) -> None:
        """Raise `SodaError`, before any training, if `item_count` items cannot get distinct IDs."""


class Tokenizer(nnx.Module):
    """Maps item vectors to codes. A subclass defines `encode`.

    One that `Reconstruction` trains also defines `quantize` and `reconstruct`, and usually
    `compute_latents`. SODA's and ETEGRec's losses need `compute_soft_assignments`.

    Args:
        config: The config that built it.
        latent_dim: The dimension of `compute_latents`.
    """

    def __init__(self, config: TokenizerConfig, latent_dim: int):
        self.config, self.latent_dim = config, latent_dim

    def encode(self, vectors: Float[Array, "item dim"]) -> Int[Array, "item level"]:
        """Compute the codes of trained or new items, under `jax.jit`.

        Args:
            vectors: Item vectors. A row's codes must not depend on the other rows.

        Returns:
            Integer codes in `range(config.codebook_size)`, which need not be unique.
        """
        raise NotImplementedError

    def fit(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        """Set parameters from the data, in place: once, outside `jax.jit` and before training.

        Args:
            inputs: The catalogue.
            key: A random key that depends on the recipe's seed.
        """

    def restart_dead_codes(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        """As `fit`, after every `Pretraining.restart_every` epochs."""

    def assign_codes(self, inputs: TokenizerInputs) -> Int[np.ndarray, "item level"]:
        """Return the codes of the whole catalogue; by default, those of `encode`."""
        return self.encode_in_chunks(inputs.vectors, inputs.mesh)

    def resolve_collisions(
        self, codes: Int[np.ndarray, "item level"], inputs: TokenizerInputs
    ) -> Int[np.ndarray, "item id_level"]:
        """Make the IDs unique; by default, with a last code that enumerates equal `codes`.

        Args:
            codes: The result of `assign_codes`.
            inputs: The catalogue.

        Returns:
            A distinct ID for every item, of the same length at every call.

        Raises:
            SodaError: If there are too few code combinations.
        """
        return append_collision_token(codes, self.config.codebook_size)

    def assign_new_ids(
        self, used_ids: Int[np.ndarray, "item id_level"], codes: Int[np.ndarray, "new level"]
    ) -> Int[np.ndarray, "new id_level"]:
        """Give IDs to items that were added after training; by default, the next free ones.

        Args:
            used_ids: The result of `resolve_collisions`.
            codes: The result of `encode` for the added items.

        Returns:
            Distinct IDs that are not in `used_ids`.

        Raises:
            SodaError: If too few IDs are free.
        """
        preferred_ids = np.pad(codes, ((0, 0), (0, used_ids.shape[1] - codes.shape[1])))
        return allocate_free_ids(used_ids, preferred_ids, self.config.codebook_size)

    def compute_latents(self, vectors: Float[Array, "item dim"]) -> Float[Array, "item latent"]:
        """Map item vectors to the space that is quantized; by default, the identity."""
        return vectors

    def compute_training_latents(
        self, vectors: Float[Array, "item dim"]
    ) -> Float[Array, "item latent"]:
        """As `compute_latents`, within a training step, where a lower precision is enough."""
        return self.compute_latents(vectors)

    def quantize(
        self, latents: Float[Array, "item latent"], item_mask: Bool[Array, " item"]
    ) -> Quantization:
        """Quantize a training batch differentiably.

        Args:
            latents: The result of `compute_training_latents`.
            item_mask: False for padding and duplicates, which batch statistics should ignore.

        Returns:
            The codes, the quantized latents and any quantization losses.
        """
        raise NotImplementedError

    def reconstruct(self, latents: Float[Array, "item latent"]) -> Float[Array, "item dim"]:
        """Map `Quantization.latents` back to item vectors."""
        raise NotImplementedError

    def compute_soft_assignments(
        self, latents: Float[Array, "item latent"], temperature: Float[Array, ""] | float
    ) -> Float[Array, "item level code"]:
        """Return each level's log-probabilities of the codes, flatter at a higher `temperature`."""
        raise NotImplementedError

    @property
    def has_encoder(self) -> bool:
        return type(self).compute_latents is not Tokenizer.compute_latents

    def encode_in_chunks(
        self, vectors: Float[np.ndarray, "item dim"], mesh: Mesh
    ) -> Int[np.ndarray, "item level"]:
        """Apply `encode` to a host table of any length."""
        return self._map_in_chunks(_encode_vectors, vectors, mesh)

    def compute_latents_in_chunks(
        self, vectors: Float[np.ndarray, "item dim"], mesh: Mesh
    ) -> Float[np.ndarray, "item latent"]:
        """Apply `compute_latents` to a host table of any length."""
        return self._map_in_chunks(_compute_latents, vectors, mesh) if self.has_encoder else vectors

    def _map_in_chunks(
        self, function: Callable[..., Array], vectors: Float[np.ndarray, "item dim"], mesh: Mesh
    ) -> np.ndarray:
        return map_in_chunks(function, mesh, mesh.shard_arrays(Weights.from_module(self)), vectors)


def _encode_vectors(
    tokenizer: Weights[Tokenizer], vectors: Float[Array, "item dim"]
) -> Int[Array, "item level"]:
    return tokenizer.to_module().encode(vectors)


def _compute_latents(
    tokenizer: Weights[Tokenizer], vectors: Float[Array, "item dim"]
) -> Float[Array, "item latent"]:
    return tokenizer.to_module().compute_latents(vectors)
