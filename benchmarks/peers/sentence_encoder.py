"""Text embedding with sentence-transformers."""

import numpy as np
lazy import torch
lazy from sentence_transformers import SentenceTransformer


def embed_texts(model: str, texts: list[str], precision: str) -> np.ndarray:
    encoder = SentenceTransformer(model, model_kwargs={"dtype": getattr(torch, precision)})
    return np.asarray(encoder.encode(texts))
