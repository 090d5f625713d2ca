"""The item tables that models gather from. Reassigning IDs swaps arrays and recompiles nothing."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from soda_jax.models.siblings import SiblingIndex
from soda_jax.runtime.compilation import copy_to_host


class Popularity(NamedTuple):
    """Items by descending training count. Tables with limited capacity hold the first of them."""

    items: Int[Array, " rank"]
    ranks: Int[Array, " item"]

    @classmethod
    def from_order(cls, items: Int[Any, " rank"]) -> Popularity:
        ranks: Any = np.empty(len(items), np.int32)
        ranks[items] = np.arange(len(items))
        return cls(items, ranks)


class Catalogue(NamedTuple):
    """Tables that are indexed by item. Sharding may pad all but `ids` with extra rows."""

    vectors: Float[Array, "item dim"]
    """Whitened item vectors; None in a run that needs none, such as SASRec's."""
    ids: Int[Array, "item level"]
    """None during tokenizer pretraining."""
    latents: Float[Array, "item latent"] | None = None
    """The frozen tokenizer's encoder outputs, if it has an encoder and a loss reads them."""
    collaborative: Float[Array, "item latent"] | None = None
    """SASRec's item embeddings, if a loss reads them."""
    popularity: Popularity | None = None
    content: Float[Array, "item content_dim"] | None = None
    """The item vectors before any smoothing, for a backbone that `scores_by_content`."""
    siblings: SiblingIndex | None = None
    """Of `ids`, if there is `content`."""

    def replace_ids(self, ids: Int[Any, "item level"]) -> Catalogue:
        """Return the catalogue with `ids`, and with the index that depends on them."""
        siblings = None if self.content is None else SiblingIndex.from_ids(copy_to_host(ids))
        return self._replace(ids=ids, siblings=siblings)

    def gather_ranked_rows(
        self, table: Float[Array, "rank width"], items: Int[Array, "*batch"]
    ) -> Float[Array, "*batch width"]:
        """Look up `items` in a table of the most popular items. Any other item gets zeros."""
        assert self.popularity is not None
        return table.at[self.popularity.ranks[items]].get(mode="fill", fill_value=0)


@dataclasses.dataclass(frozen=True)
class CatalogueSizes:
    """The sizes that the catalogue imposes on a backbone."""

    item_count: int
    id_length: int
    """Codes per ID, including any collision token."""
    codebook_size: int
    vector_dim: int
    """0 in a run without item vectors."""
    content_dim: int = 0
    """0 unless the backbone `scores_by_content`."""
