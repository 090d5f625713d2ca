"""Item vectors from content: the dataset's vectors, or its embedded text."""

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Float

from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.embeddings.text import (
    SENTENCE_T5_BASE,
    TextEncoder,
    embed_texts,
    resolve_text_encoder,
)
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.errors import SodaError, require
from soda_jax.runtime.mesh import Mesh

DEFAULT_TEXT_ENCODER = SENTENCE_T5_BASE

type ContentSource = dict[str, str] | None
"""The text settings; empty for the dataset's vectors, and None for vectors without content."""


def has_content(dataset: Dataset) -> bool:
    return dataset.vectors is not None or _has_distinct_texts(dataset)


def _has_distinct_texts(dataset: Dataset) -> bool:
    texts = Strings(dataset.texts).arrow
    return not pc.all(pc.equal(texts, texts[0])).as_py()


def get_content_source(dataset: Dataset, config: VectorConfig) -> ContentSource:
    if not config.allows_content:
        return None
    if (config.text_encoder or dataset.vectors is None) and _has_distinct_texts(dataset):
        encoder = config.text_encoder or DEFAULT_TEXT_ENCODER
        return {"text_encoder": encoder, "text_precision": config.text_precision}
    return None if dataset.vectors is None else {}


def check_text_settings(dataset: Dataset, config: VectorConfig) -> None:
    require(
        (not config.text_encoder and config.text_precision == "auto")
        or get_content_source(dataset, config),
        "VectorConfig has text settings, but no text is embedded; remove them, or use content "
        "vectors on data prepared with `items` and without `vectors`.",
    )


def resolve_content_encoder(
    dataset: Dataset, config: VectorConfig, revision: str | None = None
) -> TextEncoder | None:
    """Pin the encoder of the dataset's text, if that is embedded, to `revision` or its current."""
    source = get_content_source(dataset, config)
    return resolve_text_encoder(source["text_encoder"], revision) if source else None


def load_content_vectors(
    dataset: Dataset, config: VectorConfig, mesh: Mesh, encoder: TextEncoder | None = None
) -> Float[np.ndarray, "item dim"]:
    if encoder := encoder or resolve_content_encoder(dataset, config):
        return embed_texts(encoder, dataset.texts, config.text_precision, mesh)
    if dataset.vectors is None:
        raise SodaError(
            "Content vectors are required, but all items have the same text; "
            "prepare the data with `items` or `vectors`."
        )
    return dataset.vectors
