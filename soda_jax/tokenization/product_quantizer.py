"""Optimized product quantization (Ge et al., 2013), with residual levels within each part."""

import dataclasses
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from soda_jax.errors import require, require_positive
from soda_jax.kernels.host_random import create_host_rng
from soda_jax.kernels.kmeans import find_residual_codes, fit_mean_codebooks, fit_residual_kmeans
from soda_jax.kernels.quantization import compute_soft_assignments, quantize_residuals
from soda_jax.layers.initializers import create_constant_array
from soda_jax.tokenization.rq_vae import RqVaeConfig
from soda_jax.tokenization.semantic_ids import (
    allocate_free_ids,
    find_rows,
    interleave_groups,
    split_groups,
)
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerConfig, TokenizerInputs

_SAMPLES_PER_CODE = 128
_INITIAL_KMEANS_ITERATION_COUNT = 10


@dataclasses.dataclass(frozen=True)
class ProductQuantizerConfig(TokenizerConfig):
    """The defaults are RPG's. An ID interleaves the groups' codes, as `split_groups` expects."""

    groups: int = 32
    """The number of orthogonal parts of a vector, each of which has its own codebooks."""
    levels: int = 1
    """Residual codes per group."""
    codebook_size: int = 256
    collision_token: bool = False
    """Adds a collision token to each group, which then identifies the item by itself. If false,
    an item that duplicates all codes of an earlier one gets the next free ID."""
    rotation_steps: int = 20
    """Alternating updates of the rotation and the codebooks. At 0 the rotation is random."""

    is_trainable: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "groups", "levels", "codebook_size")

    def build(self, vector_dim: int, rngs: nnx.Rngs) -> ProductQuantizer:
        return ProductQuantizer(self, vector_dim)

    def shrink_to_catalogue(self, item_count: int) -> Self:
        """Size each group as a residual quantizer's whole ID."""
        group = RqVaeConfig((), self.levels, self.codebook_size).shrink_to_catalogue(item_count)
        return dataclasses.replace(self, levels=group.levels, codebook_size=group.codebook_size)

    def check_capacity(self, item_count: int) -> None:
        code_count = self.levels + 1 if self.collision_token else self.levels * self.groups
        require(
            item_count <= self.codebook_size**code_count,
            f"{item_count:,} items do not fit {code_count} code(s) of {self.codebook_size}; raise "
            "ProductQuantizerConfig.levels or ProductQuantizerConfig.codebook_size.",
        )


class ProductQuantizer(Tokenizer):
    """The rotation has orthonormal rows, and enough columns for parts of equal size. It therefore
    preserves distances and fills every part, whether or not `groups` divides the dimension."""

    config: ProductQuantizerConfig

    def __init__(self, config: ProductQuantizerConfig, vector_dim: int):
        super().__init__(config, vector_dim)
        part_dim = math.ceil(vector_dim / config.groups)
        shape = config.groups, config.levels, config.codebook_size, part_dim
        self.rotation = nnx.Param(create_constant_array((vector_dim, config.groups * part_dim)))
        self.codebooks = nnx.Param(create_constant_array(shape))

    def _split_parts[Vectors: (Array, np.ndarray)](self, rotated: Vectors) -> Vectors:
        """Return `[group, item, part]`, scaled so that a temperature suits any group count."""
        group_count = self.config.groups
        return (rotated * group_count**0.5).reshape(len(rotated), group_count, -1).swapaxes(0, 1)

    def _compute_parts(self, vectors: Float[Array, "item dim"]) -> Float[Array, "group item part"]:
        return self._split_parts(jnp.matmul(vectors, self.rotation[...], precision="highest"))

    def fit(self, inputs: TokenizerInputs, key: PRNGKeyArray) -> None:
        """Alternate a step of Lloyd's algorithm with the rotation that best fits its codewords."""
        config, size = self.config, self.config.codebook_size
        points = np.asarray(inputs.sample_vectors(_SAMPLES_PER_CODE * size), np.float32)
        rotation = _orthonormalize(create_host_rng(key).standard_normal(self.rotation.shape))

        def rotate_points() -> Float[np.ndarray, "group item part"]:
            return np.ascontiguousarray(self._split_parts(points @ rotation))

        codebooks = [
            fit_residual_kmeans(part, config.levels, size, key, _INITIAL_KMEANS_ITERATION_COUNT)
            for part in rotate_points()
        ]
        for _ in range(config.rotation_steps):
            reconstructions = []
            for group, part in enumerate(rotate_points()):
                codes = find_residual_codes(part, codebooks[group])
                codebooks[group] = fit_mean_codebooks(part, codes, size)
                reconstructions.append(codebooks[group][range(config.levels), codes].sum(axis=1))
            rotation = _orthonormalize(points.T @ np.hstack(reconstructions))
        self.rotation.set_value(jax.device_put(rotation))
        self.codebooks.set_value(jax.device_put(np.stack(codebooks)))

    def encode(self, vectors: Float[Array, "item dim"]) -> Int[Array, "item level"]:
        quantized = jax.vmap(quantize_residuals)(self._compute_parts(vectors), self.codebooks[...])
        return interleave_groups(quantized.codes)

    def compute_soft_assignments(
        self, latents: Float[Array, "item latent"], temperature: Float[Array, ""] | float
    ) -> Float[Array, "item level code"]:
        assign_groups = jax.vmap(compute_soft_assignments, in_axes=(0, 0, None))
        return interleave_groups(
            assign_groups(self._compute_parts(latents), self.codebooks[...], temperature)
        )

    def resolve_collisions(
        self, codes: Int[np.ndarray, "item level"], inputs: TokenizerInputs
    ) -> Int[np.ndarray, "item id_level"]:
        if self.config.collision_token:
            resolve_group, groups = (
                super().resolve_collisions,
                split_groups(codes, self.config.groups),
            )
            return interleave_groups(np.stack([resolve_group(group, inputs) for group in groups]))
        ids, duplicate_mask = codes.copy(), find_rows(codes, codes) != np.arange(len(codes))
        if duplicate_mask.any():
            ids[duplicate_mask] = allocate_free_ids(
                codes[~duplicate_mask], codes[duplicate_mask], self.config.codebook_size
            )
        return ids

    def assign_new_ids(
        self, used_ids: Int[np.ndarray, "item id_level"], codes: Int[np.ndarray, "new level"]
    ) -> Int[np.ndarray, "new id_level"]:
        group_count = self.config.groups if self.config.collision_token else 1
        groups = split_groups(used_ids, group_count), split_groups(codes, group_count)
        return interleave_groups(np.stack(list(map(super().assign_new_ids, *groups, strict=True))))


def _orthonormalize(matrix: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "row column"]:
    """Return the nearest matrix with orthonormal rows, which solves the Procrustes problem."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return (left @ right).astype(np.float32)
