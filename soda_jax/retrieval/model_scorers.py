"""Scorers that read the trained model. Neither takes longer in a larger catalogue."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from soda_jax.errors import require_positive
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import reduce_row_sum
from soda_jax.kernels.top_k import find_top_k_indices
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.scorers import Features, Query, Scorer, ScorerFitInputs, Tables
from soda_jax.runtime.compilation import map_in_chunks
from soda_jax.runtime.precision import get_operand_dtype

# Above this, the item head computes each candidate's key, which slows a request by a tenth.
_MAX_STORED_KEYS = 2**19


@dataclasses.dataclass(frozen=True)
class Decoder(Scorer):
    """The beam's log-probability. An item outside the beam gets the beam's minimum."""

    priors: ClassVar = {"log_p": 0.2}

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        minimum = jnp.min(jnp.where(query.beam >= 0, query.log_p, 0), axis=1, keepdims=True)
        padding = (0, 0), (0, items.shape[1] - query.beam.shape[1])
        log_p = jnp.pad(query.log_p, padding, constant_values=-jnp.inf)
        return {"log_p": jnp.maximum(log_p, minimum)}


@dataclasses.dataclass(frozen=True)
class ItemHead(Scorer):
    """The cosine that `ItemSoftmax` trains. It proposes its best unseen items."""

    candidates: int = 32
    shortlist: int = 32768
    """It proposes from this many of the most frequent items, and scores any item."""

    needs: ClassVar = ("item_head",)
    priors: ClassVar = {"cosine": 0.5}

    def __post_init__(self) -> None:
        require_positive(self, "shortlist")

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        assert inputs.catalogue and inputs.catalogue.popularity
        shortlist = np.asarray(inputs.catalogue.popularity.items)[: self.shortlist]
        compute_keys = functools.partial(
            map_in_chunks, _compute_item_keys, inputs.mesh, inputs.model, inputs.catalogue
        )
        if inputs.item_count > _MAX_STORED_KEYS:
            return {"shortlist": compute_keys(shortlist)}
        keys = compute_keys(np.arange(inputs.item_count, dtype=np.int32))
        return {"keys": keys, "shortlist": keys[shortlist]}

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        popularity, keys = query.catalogue.popularity, tables["shortlist"]
        assert popularity is not None
        queries = query.model.compute_item_queries(query.context)[:, 0]
        cosines = compute_inner_products(queries, keys, query.model.precision)
        seen_ranks = jnp.where(query.history >= 0, popularity.ranks[query.history], len(keys))
        cosines = jax.vmap(lambda row, at: row.at[at].set(-2, mode="drop"))(cosines, seen_ranks)
        return popularity.items[find_top_k_indices(cosines, min(self.candidates, len(keys)))]

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        if "keys" in tables:
            keys = tables["keys"][items].astype(jnp.float32)
        else:
            keys = query.model.compute_item_keys(query.catalogue, items)
        queries = query.model.compute_item_queries(query.context)
        return {"cosine": 10 * reduce_row_sum(queries * keys)[..., 0]}


def _compute_item_keys(
    weights: Weights[SequenceModel], catalogue: Catalogue, items: Int[Array, " item"]
) -> Float[Array, "item width"]:
    model = weights.to_module()
    return model.compute_item_keys(catalogue, items).astype(get_operand_dtype(model.precision))
