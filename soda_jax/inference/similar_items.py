"""An item's nearest neighbors, by the cosine of the items' vectors."""

import functools

import numpy as np
from jaxtyping import Float, Int

from soda_jax.embeddings.item_vectors import ItemVectors
from soda_jax.errors import SodaError
from soda_jax.inference.eligibility import EligibleItems
from soda_jax.io.blocks import map_rows
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.layers.weights import Weights
from soda_jax.models.item_table import ItemTableBackbone
from soda_jax.models.sequence_model import SequenceModel

# Converting the table takes most of a request's time, so up to 256 MB of it are kept converted.
_MAX_CONVERTED_VALUES = 2**26


def get_similarity_table(
    vectors: ItemVectors | None, model: Weights[SequenceModel]
) -> Float[np.ndarray, "item dim"] | None:
    """Return the vectors that added items share a space with, or else the model's embeddings."""
    if vectors:
        return vectors.content
    backbone = model.to_module().backbone
    if not isinstance(backbone, ItemTableBackbone):
        return None
    return np.asarray(backbone.embedding.get_value())[: backbone.sizes.item_count]


def _convert_to_unit_vectors(rows: Float[np.ndarray, "row dim"]) -> Float[np.ndarray, "row dim"]:
    return normalize_l2(np.asarray(rows, np.float32))


class SimilarItems:
    def __init__(
        self,
        trained: Float[np.ndarray, "item dim"] | None,
        added: Float[np.ndarray, "new dim"],
    ):
        self._tables = [] if trained is None else [x for x in (trained, added) if len(x)]

    @functools.cached_property
    def _unit_vectors(self) -> Float[np.ndarray, "item dim"] | None:
        if not 0 < sum(table.size for table in self._tables) <= _MAX_CONVERTED_VALUES:
            return None
        tables = [map_rows(_convert_to_unit_vectors, table) for table in self._tables]
        return np.vstack(tables) if len(tables) > 1 else tables[0]

    def preload(self) -> None:
        _ = self._unit_vectors

    def _compute_cosines(self, item: int) -> Float[np.ndarray, " item"]:
        if not self._tables:
            raise SodaError(
                "This run has neither item vectors nor a table of item embeddings; "
                "recommend for a `history` of that item instead."
            )
        if self._unit_vectors is not None:
            return self._unit_vectors @ self._unit_vectors[item]
        trained, added = self._tables[0], self._tables[-1]
        vector = trained[item] if item < len(trained) else added[item - len(trained)]
        query = _convert_to_unit_vectors(vector)
        return np.concatenate(
            [map_rows(lambda x: _convert_to_unit_vectors(x) @ query, x) for x in self._tables]
        )

    def find_neighbors(
        self, item: int, k: int, eligible: EligibleItems
    ) -> tuple[Int[np.ndarray, " rank"], Float[np.ndarray, " rank"]]:
        """Return up to `k` other eligible items and their cosines. Ties are in index order."""
        cosines, mask = self._compute_cosines(item), eligible.mask.copy()
        mask[eligible.blocked] = mask[item] = False
        items = np.flatnonzero(mask)
        if len(items) > k:
            items = items[cosines[items] >= np.partition(cosines[items], -k)[-k]]
        items = items[np.argsort(-cosines[items], kind="stable")[:k]]
        return items, cosines[items].clip(-1, 1)
