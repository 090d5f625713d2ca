"""Tests of the Sentence-T5 path on a tiny random model, without the hub."""

import json

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers

from soda_jax.embeddings.sentence_t5 import is_sentence_t5
from soda_jax.embeddings.text import embed_texts, resolve_text_encoder
from soda_jax.runs.migrations import recover_text_encoder
from soda_jax.runtime.mesh import Mesh

WORDS = "abcdef"
MAX_LENGTH = 6  # Below 8, every offset has a separate position bucket.
TEXTS = ["a", "b c d", "d c b", "f e d c b a a b", "e e", "b c d"]
BLOCK = "encoder.block.0.layer"
SHAPES = {
    "shared": (len(WORDS), 8),
    **{f"{BLOCK}.0.SelfAttention.{name}": (6, 8) for name in "qkv"},
    f"{BLOCK}.0.SelfAttention.o": (8, 6),
    f"{BLOCK}.0.SelfAttention.relative_attention_bias": (32, 2),
    f"{BLOCK}.0.layer_norm": (8,),
    f"{BLOCK}.1.DenseReluDense.wi": (12, 8),
    f"{BLOCK}.1.DenseReluDense.wo": (8, 12),
    f"{BLOCK}.1.layer_norm": (8,),
    "encoder.final_layer_norm": (8,),
    "linear": (5, 8),
}
rng = np.random.default_rng(0)
WEIGHTS = {name: np.float32(rng.normal(0, 0.7, shape)) for name, shape in SHAPES.items()}
CONFIG_FILES = {
    "config.json": {
        "model_type": "t5",
        "feed_forward_proj": "relu",
        "relative_attention_num_buckets": 32,
        "vocab_size": len(WORDS),
        "d_model": 8,
        "num_heads": 2,
        "d_kv": 3,
        "d_ff": 12,
        "num_layers": 1,
    },
    "modules.json": [
        {"type": f"sentence_transformers.models.{name}"}
        for name in ("Transformer", "Pooling", "Dense", "Normalize")
    ],
    "sentence_bert_config.json": {"max_seq_length": MAX_LENGTH, "do_lower_case": False},
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
    "2_Dense/config.json": {
        "bias": False,
        "activation_function": "torch.nn.modules.linear.Identity",
    },
}
# The files that differ when sentence-transformers 6.4.0 saves the model.
VERSION_6_FILES = {
    "sentence_bert_config.json": {"transformer_task": "feature-extraction"},
    "tokenizer_config.json": {"model_max_length": MAX_LENGTH},
    "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": True},
}
PROMPT_FILES = {
    "config_sentence_transformers.json": {
        "default_prompt_name": "item",
        "prompts": {"query": "a ", "item": "f c "},
    }
}


def write_model(directory, files=None):
    for name, content in (CONFIG_FILES | (files or {})).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    arrays = {f"{name}.weight": array for name, array in WEIGHTS.items()}
    save_file(
        {"linear.weight": arrays.pop("linear.weight")}, directory / "2_Dense/model.safetensors"
    )
    save_file(arrays, directory / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))


def compute_reference_embedding(text):
    """Embed one unpacked text in NumPy float64."""

    def apply_rms_norm(x, name):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6) * WEIGHTS[name]

    x = np.float64(WEIGHTS["shared"][[WORDS.index(word) for word in text.split()[:MAX_LENGTH]]])
    attention, mlp = f"{BLOCK}.0.SelfAttention", f"{BLOCK}.1.DenseReluDense"
    normalized = apply_rms_norm(x, f"{BLOCK}.0.layer_norm")
    queries, keys, values = (
        (normalized @ WEIGHTS[f"{attention}.{name}"].T).reshape(len(x), 2, 3) for name in "qkv"
    )
    offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
    bias = WEIGHTS[f"{attention}.relative_attention_bias"][np.abs(offsets) + 16 * (offsets > 0)]
    weights = softmax(np.einsum("qhd,khd->qkh", queries, keys) + bias, axis=1)
    x += np.einsum("qkh,khd->qhd", weights, values).reshape(len(x), 6) @ WEIGHTS[f"{attention}.o"].T
    hidden = apply_rms_norm(x, f"{BLOCK}.1.layer_norm") @ WEIGHTS[f"{mlp}.wi"].T
    x += np.maximum(hidden, 0) @ WEIGHTS[f"{mlp}.wo"].T
    vector = apply_rms_norm(x, "encoder.final_layer_norm").mean(axis=0) @ WEIGHTS["linear"].T
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize("source", ["directory", "hub"])
def test_embed_texts_matches_float64_sentence_t5(source, monkeypatch, tmp_path):
    def download_snapshot(model, revision, allow_patterns):
        assert (model, revision) == ("test/tiny-sentence-t5", "a" * 40)
        return str(tmp_path)

    write_model(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    model = f"test/tiny-sentence-t5@{'a' * 40}" if source == "hub" else str(tmp_path)
    expected = [compute_reference_embedding(text) for text in TEXTS]
    vectors = embed_texts(resolve_text_encoder(model), TEXTS, "float32", Mesh.create())
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def assert_embeds_with_prompt(encoder, prompt):
    expected = [compute_reference_embedding(prompt + text) for text in TEXTS]
    vectors = embed_texts(encoder, TEXTS, "float32", Mesh.create())
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("files", "prompt"),
    [(VERSION_6_FILES, ""), (VERSION_6_FILES | PROMPT_FILES, "f c "), (PROMPT_FILES, "f c ")],
)
def test_embed_texts_follows_saved_length_and_default_prompt(files, prompt, tmp_path):
    write_model(tmp_path, files)
    assert_embeds_with_prompt(resolve_text_encoder(str(tmp_path)), prompt)


@pytest.mark.parametrize(("files", "prompt"), [({}, ""), (VERSION_6_FILES, "f c ")])
def test_recover_text_encoder_embeds_as_a_run_without_a_revision_did(files, prompt, tmp_path):
    write_model(tmp_path, files | PROMPT_FILES)
    assert_embeds_with_prompt(resolve_text_encoder(str(tmp_path)), "f c ")  # Fills the cache.
    assert_embeds_with_prompt(recover_text_encoder(str(tmp_path), None), prompt)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "cls"}),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}),
        ("1_Pooling/config.json", {"include_prompt": False}),
        ("2_Dense/config.json", {"use_residual": True}),
        ("sentence_bert_config.json", {"do_lower_case": True}),
        ("config_sentence_transformers.json", {"truncate_dim": 3}),
    ],
)
def test_is_sentence_t5_rejects_unsupported_settings(name, settings, tmp_path):
    files = CONFIG_FILES | VERSION_6_FILES
    write_model(tmp_path, files | {name: files.get(name, {}) | settings})
    assert not is_sentence_t5(tmp_path, "f c ")
