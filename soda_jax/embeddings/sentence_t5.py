"""Sentence-T5 in JAX: the T5 encoder, mean pooling, a linear layer and L2 normalization."""

import functools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from tokenizers import Tokenizer

from soda_jax.data.packing import fill_rows, iterate_row_batches, pack_sequences, plan_rows
from soda_jax.data.sequences import Sequences
from soda_jax.io.arrays import load_arrays
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.reductions import normalize_l2
from soda_jax.layers.dense import Dense
from soda_jax.layers.position_bias import POSITION_BUCKET_COUNT
from soda_jax.layers.t5 import Embedder, T5Config, T5Encoder
from soda_jax.layers.weights import Weights
from soda_jax.runtime.compilation import jit_with_sharding, map_concurrently
from soda_jax.runtime.mesh import Mesh
from soda_jax.runtime.precision import get_operand_dtype
from soda_jax.runtime.progress import show_progress

_TOKENS_PER_DEVICE = 1024
_SHORT_ROW_WIDTH = 128
_WIDTH_MULTIPLE = 32
_MIN_TOKENS_FOR_SHORT_ROWS = 20_000
_PROJECTION_NAMES = {"q": "query", "k": "key", "v": "value", "o": "out"}
# Substitutions, applied in order, from Hugging Face parameter names to attribute paths.
_NAME_SUBSTITUTIONS: Sequence[tuple[str, Any]] = (
    (r"^(shared|encoder\.embed_tokens)\.weight", "token_embedder.embedding"),
    (r"block\.0\..*relative_attention_bias\.weight", "relpos_bias.rel_embedding"),
    (r"final_layer_norm\.weight", "encoder_norm.scale"),
    (r"block\.", "layers."),
    (r"layer\.0\.layer_norm\.weight", "pre_attention_layer_norm.scale"),
    (r"layer\.1\.layer_norm\.weight", "pre_mlp_layer_norm.scale"),
    (
        r"layer\.0\.SelfAttention\.(\w)\.weight",
        lambda match: f"attention.{_PROJECTION_NAMES[match[1]]}.kernel",
    ),
    (r"layer\.1\.DenseReluDense\.(\w+)\.weight", r"mlp.\1.kernel"),
    (r"^linear\.weight", "projection.kernel"),
)


class SentenceT5(nnx.Module):
    def __init__(self, config: T5Config, vocabulary_size: int, output_dim: int, rngs: nnx.Rngs):
        self.token_embedder = Embedder(config, vocabulary_size, rngs)
        self.encoder = T5Encoder(config, rngs)
        self.projection = Dense(config.width, output_dim, config.precision, rngs)

    def __call__(
        self, tokens: Int[Array, "row token"], segments: Int[Array, "row token"], segment_count: int
    ) -> Float[Array, "row segment dim"]:
        """Embed the texts packed in a row, whose segment IDs are 1 to `segment_count`."""
        attention_mask = segments[:, :, None] == segments[:, None, :]
        encoded = self.encoder(self.token_embedder(tokens), attention_mask, Dropout())
        segment_mask = segments[:, None, :] == jnp.arange(1, segment_count + 1)[:, None]
        # Sum pooling equals mean pooling after the L2 normalization.
        pooled = jnp.matmul(segment_mask.astype(jnp.float32), encoded, precision="highest")
        return normalize_l2(self.projection(pooled))


def read_config(directory: Path, name: str) -> Any:
    """Read a model's JSON file; a missing one is empty."""
    return json.loads((directory / name).read_bytes()) if (directory / name).is_file() else {}


def read_default_prompt(directory: Path) -> str:
    """Return the prefix that sentence-transformers adds to every text."""
    config = read_config(directory, "config_sentence_transformers.json")
    return config.get("prompts", {}).get(config.get("default_prompt_name")) or ""


def _read_max_length(directory: Path) -> int:
    """Read the token limit, which sentence-transformers 6 saves with the tokenizer."""
    max_length = read_config(directory, "sentence_bert_config.json").get("max_seq_length")
    tokenizer_config = read_config(directory, "tokenizer_config.json")
    # Transformers records the absence of a limit as 10^30.
    return min(max_length or tokenizer_config.get("model_max_length", sys.maxsize), sys.maxsize)


def _has_mean_pooling(config: dict[str, Any]) -> bool:
    """Check the mode of sentence-transformers 6, or the flags of earlier versions."""
    flags = [name for name, value in config.items() if name.startswith("pooling_mode_") and value]
    return config.get("pooling_mode", flags) in ("mean", ["mean"], ["pooling_mode_mean_tokens"])


def is_sentence_t5(directory: Path, prompt: str) -> bool:
    """Return whether `SentenceT5` of `prompt + text` is the model in `directory`."""
    t5_config = read_config(directory, "config.json")
    input_config = read_config(directory, "sentence_bert_config.json")
    pooling_config = read_config(directory, "1_Pooling/config.json")
    dense_config = read_config(directory, "2_Dense/config.json")
    modules = [
        module["type"].rpartition(".")[2] for module in read_config(directory, "modules.json")
    ]
    return (
        modules == ["Transformer", "Pooling", "Dense", "Normalize"]
        and (t5_config.get("model_type"), t5_config.get("feed_forward_proj")) == ("t5", "relu")
        and t5_config.get("relative_attention_num_buckets") == POSITION_BUCKET_COUNT
        and not (input_config.get("do_lower_case") or input_config.get("processing_kwargs"))
        and _has_mean_pooling(pooling_config)
        and (pooling_config.get("include_prompt", True) or not prompt)
        and (dense_config.get("bias"), dense_config.get("activation_function"))
        == (False, "torch.nn.modules.linear.Identity")
        and not dense_config.get("use_residual")
        and not read_config(directory, "config_sentence_transformers.json").get("truncate_dim")
    )


@functools.partial(jax.jit, static_argnums=1)
def _convert_to_kernel(
    weight: Float[Array, "output input"], dtype: jnp.dtype
) -> Float[Array, "input output"]:
    return weight.astype(dtype).T


def _load_weights(directory: Path, precision: str) -> Weights[SentenceT5]:
    t5_config = read_config(directory, "config.json")
    config = T5Config(
        t5_config["d_model"],
        t5_config["num_heads"],
        t5_config["d_kv"],
        t5_config["d_ff"],
        t5_config["num_layers"],
        precision=precision,
    )
    arrays = {}
    for file in ("model.safetensors", "2_Dense/model.safetensors"):
        for name, array in load_arrays(directory / file).items():
            for pattern, replacement in _NAME_SUBSTITUTIONS:
                name = re.sub(pattern, replacement, name)
            if name.endswith("kernel"):
                arrays[name] = _convert_to_kernel(array, get_operand_dtype(precision))
            else:
                arrays[name] = (
                    array if name == "token_embedder.embedding" else array.T.astype(np.float32)
                )
    output_dim = arrays["projection.kernel"].shape[1]
    abstract_weights = Weights.create_abstract(
        lambda rngs: SentenceT5(config, t5_config["vocab_size"], output_dim, rngs)
    )
    return abstract_weights.load_arrays(arrays, str(directory))


def _tokenize_texts(directory: Path, texts: Sequence[str]) -> Sequences:
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_read_max_length(directory))
    tokens = [encoding.ids for encoding in tokenizer.encode_batch([text.strip() for text in texts])]
    return Sequences.from_lists(tokens, [""] * len(tokens))


def _embed_rows(
    segment_count: int, weights: Weights[SentenceT5], rows: tuple[Array, Array]
) -> Array:
    return weights.to_module()(*rows, segment_count)


def _choose_row_widths(lengths: Int[np.ndarray, " text"]) -> Int[np.ndarray, " text"]:
    """Choose the row width per text.

    The cost of attention grows with the width, so short texts get narrower rows if they have enough
    tokens to amortize another compilation.
    """
    max_width = -(-lengths.max() // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    short_mask = lengths <= min(_SHORT_ROW_WIDTH, max_width)
    uses_short_rows = lengths[short_mask].sum() >= _MIN_TOKENS_FOR_SHORT_ROWS
    return np.where(short_mask & uses_short_rows, min(_SHORT_ROW_WIDTH, max_width), max_width)


def embed_with_sentence_t5(
    directory: Path, texts: Sequence[str], precision: str, mesh: Mesh
) -> Float[np.ndarray, "text dim"]:
    """Embed `texts`, packing several per row to minimize compilations and padding."""
    weights = mesh.shard_arrays(_load_weights(directory, precision))
    sequences = _tokenize_texts(directory, texts)
    embed_rows = jit_with_sharding(_embed_rows, mesh, static=1)
    vectors = np.empty((len(texts), weights.arrays["projection.kernel"].shape[1]), np.float32)

    def embed_batch(batch: tuple[Int[np.ndarray, "row segment"], int]) -> int:
        text_indices, width = batch
        rows, text_mask = pack_sequences(sequences, text_indices, width), text_indices >= 0
        inputs = mesh.shard_batch((sequences.events[rows.sources], rows.segments))
        embeddings = np.asarray(embed_rows(text_indices.shape[1], weights, inputs))
        vectors[text_indices[text_mask]] = embeddings[: len(text_indices)][text_mask]
        return int(text_mask.sum())

    widths, batches = _choose_row_widths(sequences.lengths), []
    for width in np.unique(widths).tolist():
        group = np.flatnonzero(widths == width)
        lengths = sequences.lengths[group]
        layout = fill_rows(plan_rows(lengths, width, width), lengths, np.random.default_rng(0))
        row_count = min(max(_TOKENS_PER_DEVICE // width, 1) * mesh.batch_shard_count, len(layout))
        text_indices = np.append(group, -1)[layout]
        batches += [(batch, width) for batch in iterate_row_batches(text_indices, row_count)]
    with show_progress("Embedding text", len(texts)) as advance_progress:
        for text_count in map_concurrently(mesh, embed_batch, batches):
            advance_progress(text_count)
    return vectors
