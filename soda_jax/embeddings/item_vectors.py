"""A catalogue's whitened and smoothed vectors, with the transforms that apply to new items."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.sequences import Sequences
from soda_jax.embeddings.cooccurrence import (
    average_unit_vectors,
    smooth_item_vectors,
    sum_cooccurring_vectors,
)
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.embeddings.whitening import Whitening, find_distinct_rows
from soda_jax.io.blocks import map_rows
from soda_jax.kernels.reductions import normalize_l2


def _fit_whitening(vectors: Float[np.ndarray, "item dim"], config: VectorConfig) -> Whitening:
    dim = vectors.shape[1]
    return Whitening(np.zeros(dim), np.eye(dim)) if config.raw else Whitening.fit(vectors, config)


class ItemVectors(NamedTuple):
    vectors: Float[np.ndarray, "item dim"]
    """The input of the tokenizer and the backbone."""
    distinct_items: Int[np.ndarray, " distinct"]
    """The first item with each distinct vector."""
    content: Float[np.ndarray, "item content_dim"]
    """The whitened vectors before any smoothing."""
    whitening: Whitening
    second_whitening: Whitening | None = None
    """Applied after smoothing."""
    text_revision: str | None = None
    """The `TextEncoder.revision` that embedded the items, which new items must share."""

    @classmethod
    def from_raw(
        cls, raw_vectors: Float[np.ndarray, "item raw"], log: Sequences, config: VectorConfig
    ) -> ItemVectors:
        """Whiten and smooth `raw_vectors`, with at most 2.5 tables of vectors in memory."""
        whitening, second_whitening = _fit_whitening(raw_vectors, config), None
        content = vectors = map_rows(whitening, raw_vectors)
        if config.smoothing:
            content = map_rows(normalize_l2, vectors, out=vectors).astype(np.float16)
            for _ in range(config.smoothing):
                vectors = smooth_item_vectors(vectors, log)
            second_whitening = _fit_whitening(vectors, config)
            vectors = map_rows(second_whitening, vectors)
        distinct_items = find_distinct_rows(vectors).astype(np.int32)
        return cls(vectors, distinct_items, content, whitening, second_whitening)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> ItemVectors:
        second_whitening = None
        if "second_mean" in arrays:
            second_whitening = Whitening(arrays["second_mean"], arrays["second_matrix"])
        return cls(
            arrays["vectors"],
            np.asarray(arrays["distinct"]),
            arrays.get("content", arrays["vectors"]),
            Whitening(arrays["mean"], arrays["matrix"]),
            second_whitening,
            arrays["text_revision"].tobytes().decode() if "text_revision" in arrays else None,
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"vectors": self.vectors, "distinct": self.distinct_items}
        arrays["mean"], arrays["matrix"] = self.whitening
        if self.second_whitening:
            arrays["content"] = self.content
            arrays["second_mean"], arrays["second_matrix"] = self.second_whitening
        if self.text_revision:
            arrays["text_revision"] = np.frombuffer(self.text_revision.encode(), np.uint8)
        return arrays

    def whiten_new_items(
        self, raw_vectors: Float[np.ndarray, "new raw"]
    ) -> Float[np.ndarray, "new content_dim"]:
        """Map raw vectors to the space of `content`."""
        return map_rows(self.whitening, raw_vectors)

    def project_new_items(
        self, content: Float[np.ndarray, "new content_dim"]
    ) -> Float[np.ndarray, "new dim"]:
        """Map `content` to the space of `vectors`, for items without events to smooth by."""
        return self.second_whitening(normalize_l2(content)) if self.second_whitening else content

    def append_items(
        self, content: Float[np.ndarray, "new content_dim"], log: Sequences
    ) -> ItemVectors:
        """Append items, smoothed by `log`. No other item's vector changes.

        An item whose `content` is zero gets the mean direction of the items that occur near it.
        """
        first_item, is_smoothed = len(self.vectors), self.second_whitening is not None
        content = normalize_l2(content) if is_smoothed else content
        table = np.vstack([self.content, content], dtype=self.content.dtype)
        sums = sum_cooccurring_vectors(table, log, first_item)
        content = np.where(content.any(axis=1, keepdims=True), content, normalize_l2(sums))
        table[first_item:], vectors = content, table
        if self.second_whitening:
            smoothed = self.second_whitening(average_unit_vectors(content, sums))
            vectors = np.vstack([self.vectors, smoothed], dtype=self.vectors.dtype)
        distinct_items = np.append(self.distinct_items, np.arange(first_item, len(table)))
        return self._replace(
            vectors=vectors, content=table, distinct_items=distinct_items.astype(np.int32)
        )
