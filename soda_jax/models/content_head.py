"""Logits that compare a decoder's state, and the history's content, with each code's items."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from soda_jax.io.blocks import subsample_rows
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.kmeans import fit_mean_codebooks
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import reduce_row_sum
from soda_jax.layers.dense import Dense
from soda_jax.layers.initializers import create_constant_array, create_normal_initializer
from soda_jax.models.backbone import MASKED_LOGIT
from soda_jax.models.catalogue import Catalogue, CatalogueSizes

_EMBEDDING_SCALE, _GATE_SCALE, _BIAS_SCALE = 0.06, 0.03, 0.1
_MEAN_GATE = 4.0
_SAMPLES_PER_CODE = 128


def resize_vectors[Vectors: (Array, np.ndarray)](vectors: Vectors, width: int) -> Vectors:
    """Keep the leading principal components, and pad with zeros."""
    padding = *[(0, 0)] * (vectors.ndim - 1), (0, max(width - vectors.shape[-1], 0))
    return vectors.__array_namespace__().pad(vectors[..., :width], padding)  # type: ignore[attr-defined]


class ContentHead(nnx.Module):
    """`logit = query(state) . (embedding + vector) + gate(state) * profile . content`.

    For a code, `vector` and `content` are the means over its items. The last level scores each
    item under the prefix by its own, so it needs no meaning in the last code, nor any training on
    the item.
    """

    def __init__(
        self,
        sizes: CatalogueSizes,
        width: int,
        max_item_embeddings: int,
        precision: str,
        rngs: nnx.Rngs,
    ):
        self.precision, self.width = precision, width
        self.queries = nnx.List(
            Dense(width, width, precision, rngs) for _ in range(sizes.id_length)
        )
        initializer, gate_shape = (
            create_normal_initializer(_EMBEDDING_SCALE),
            (sizes.id_length, width),
        )
        self.gates = nnx.Param(create_normal_initializer(_GATE_SCALE)(rngs.params(), gate_shape))
        item_shape = min(max_item_embeddings, sizes.item_count), width
        self.item_embedding = nnx.Param(initializer(rngs.params(), item_shape))
        code_shape = max(sizes.id_length - 1, 1), sizes.codebook_size
        self.code_keys = nnx.Param(initializer(rngs.params(), (*code_shape, width)))
        self.code_biases = nnx.Param(create_constant_array(code_shape, _BIAS_SCALE))
        self.mean_vectors = nnx.Variable(create_constant_array((*code_shape, width)))
        self.mean_content = nnx.Variable(create_constant_array((*code_shape, sizes.content_dim)))

    def fit_codewords(self, catalogue: Catalogue) -> None:
        """Set each code's means, of the residuals after the earlier levels, from host tables."""
        assert catalogue.content is not None
        level_count, code_count = self.code_biases.shape
        items = subsample_rows(np.arange(len(catalogue.ids)), _SAMPLES_PER_CODE * code_count)
        codes = np.asarray(catalogue.ids)[items, :level_count]
        for variable, points in (
            (self.mean_vectors, resize_vectors(np.asarray(catalogue.vectors)[items], self.width)),
            (self.mean_content, np.asarray(catalogue.content)[items]),
        ):
            codebooks = fit_mean_codebooks(points.astype(np.float32), codes, code_count)
            variable.set_value(jax.device_put(codebooks))

    def compute_item_keys(
        self, catalogue: Catalogue, items: Int[Array, "*batch"], dropout: Dropout = Dropout()
    ) -> Float[Array, "*batch width"]:
        vectors = resize_vectors(catalogue.vectors[items], self.width)
        return dropout(catalogue.gather_ranked_rows(self.item_embedding[...], items)) + vectors

    def compute_logits(
        self,
        catalogue: Catalogue,
        prefixes: Int[Array, "row query level"],
        states: Float[Array, "row query width"],
        profiles: Float[Array, "row #query dim"],
    ) -> Float[Array, "row query code"]:
        """Return the logits of the code after `prefixes`."""
        level = prefixes.shape[-1]
        queries = self.queries[level](states)
        profiles *= _MEAN_GATE + reduce_row_sum(states * self.gates[level])
        if level == len(self.queries) - 1:
            return self._score_siblings(catalogue, prefixes, queries, profiles)

        def score_codes(x: Array, keys: Array) -> Float[Array, "row query code"]:
            logits = compute_inner_products(jax.lax.collapse(x, 0, 2), keys, self.precision)
            return logits.reshape(*x.shape[:2], -1)

        logits = score_codes(queries, self.code_keys[level] + self.mean_vectors[level])
        logits += score_codes(profiles, self.mean_content[level])
        return logits + self.code_biases[level] / _BIAS_SCALE

    def _score_siblings(
        self,
        catalogue: Catalogue,
        prefixes: Int[Array, "row query level"],
        queries: Float[Array, "row query width"],
        profiles: Float[Array, "row query dim"],
    ) -> Float[Array, "row query code"]:
        index, content = catalogue.siblings, catalogue.content
        assert index is not None and content is not None
        items = index.find_items(catalogue.ids, prefixes)
        scores = reduce_row_sum(self.compute_item_keys(catalogue, items) * queries[:, :, None])
        scores += reduce_row_sum(content[items].astype(jnp.float32) * profiles[:, :, None])
        scores = scores[..., 0]
        codes = jnp.where(items >= 0, catalogue.ids[items, -1], index.code_count)
        logits = jnp.full((*items.shape[:2], index.code_count), MASKED_LOGIT)
        return jnp.put_along_axis(logits, codes, scores, axis=-1, inplace=False, mode="drop")
