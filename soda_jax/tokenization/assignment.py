"""Runs a tokenizer's host-side methods on a mesh, and validates the IDs that it assigns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from soda_jax.errors import require
from soda_jax.layers.weights import Weights
from soda_jax.runtime.cluster import broadcast_from_leader
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.health import check_not_collapsed
from soda_jax.tokenization.semantic_ids import count_distinct_ids
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerInputs


class IdAssignment(NamedTuple):
    ids: Int[np.ndarray, "item id_level"]
    codes: Int[np.ndarray, "item level"]
    """Before collisions were resolved."""


def mutate_tokenizer(
    tokenizer: Weights[Tokenizer], mutate: Callable[[Tokenizer], None], mesh: Mesh
) -> Weights[Tokenizer]:
    """Apply `mutate` to a local copy. Hosts may round differently, so all take the leader's."""
    module = jax.device_put(copy_to_host(tokenizer)).to_module()
    mutate(module)
    arrays = broadcast_from_leader(Weights.from_module(module).arrays)
    return mesh.shard_arrays(
        tokenizer.load_arrays(arrays, f"{type(module).__name__}, once fitted,")
    )


def assign_ids(tokenizer: Weights[Tokenizer], inputs: TokenizerInputs) -> IdAssignment:
    module, item_count = tokenizer.to_module(), len(inputs.vectors)
    name, codebook_size = type(module).__name__, module.config.codebook_size

    def check_codes(codes: np.ndarray) -> Int[np.ndarray, "item level"]:
        require(
            codes.ndim == 2 and len(codes) == item_count and codes.dtype.kind in "iu",
            f"{name} returned {codes.dtype} codes of shape {codes.shape}; "
            f"expected integers of shape ({item_count}, levels).",
        )
        require(
            codes.min() >= 0 and codes.max() < codebook_size,
            f"{name} returned codes from {codes.min()} to {codes.max()}; "
            f"expected 0 <= code < codebook_size={codebook_size}.",
        )
        return np.asarray(codes, np.int32)

    codes = check_codes(np.asarray(module.assign_codes(inputs)))
    if module.config.is_trainable:
        check_not_collapsed(codes[inputs.distinct_items], codebook_size)
    ids = check_codes(np.asarray(module.resolve_collisions(codes, inputs)))
    require(
        count_distinct_ids(ids, codebook_size) == item_count,
        f"{name}.resolve_collisions returned duplicate IDs; return a distinct ID for every item.",
    )
    return IdAssignment(ids, codes)
