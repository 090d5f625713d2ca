"""Tests of text embedding with the published model, and of model dispatch and caching."""

import os
import selectors
import socket
import subprocess
import sys
import types

import huggingface_hub
import numpy as np
import pytest
from builders import FIXTURES
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from soda_jax.embeddings.content import DEFAULT_TEXT_ENCODER
from soda_jax.embeddings.text import TextEncoder, embed_texts, resolve_text_encoder
from soda_jax.errors import SodaError
from soda_jax.runtime.mesh import Mesh

RECORDED_MODEL = "sentence-transformers/sentence-t5-base"
RECORDING_PATH = FIXTURES / "sentence_t5_base.npz"
FOUR_DEVICE_SCRIPT = """
import sys, numpy
from soda_jax.embeddings.text import embed_texts, resolve_text_encoder
from soda_jax.runtime.mesh import Mesh
model, recording_path, output_path = sys.argv[1:]
texts = numpy.load(recording_path)["texts"].tolist()
mesh = Mesh.create({"fsdp": 2, "tensor": 2})
numpy.save(output_path, embed_texts(resolve_text_encoder(model), texts, "float32", mesh))
"""


@pytest.fixture(scope="module")
def recording():
    """Recorded sentence-transformers output. Skips if the hub does not serve the model.

    The check calls no soda_jax code, so an error in the library cannot cause a skip.
    """
    url = huggingface_hub.hf_hub_url(RECORDED_MODEL, "model.safetensors")
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=30)
    except (httpx.HTTPError, OfflineModeIsEnabled) as error:
        pytest.skip(f"{url} is unavailable: {error!r}")
    return dict(np.load(RECORDING_PATH))


def embed_recorded_texts(recording, precision):
    encoder = resolve_text_encoder(DEFAULT_TEXT_ENCODER)
    return embed_texts(encoder, recording["texts"].tolist(), precision, Mesh.create())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_embed_texts_matches_sentence_transformers(recording, precision):
    vectors = embed_recorded_texts(recording, precision)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert np.sum(vectors * recording["vectors"], axis=1).min() >= 0.9999


def test_fetch_files_limits_timeout_to_what_selectors_accept(monkeypatch, tmp_path):
    def download_snapshot(*_, **__):
        reader, writer = socket.socketpair()
        with reader, writer, selectors.DefaultSelector() as selector:
            selector.register(writer, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return tmp_path

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert TextEncoder("owner/model", "revision").fetch_files("*.json") == tmp_path


def test_embed_texts_on_four_devices_matches_one_device(recording, tmp_path):
    output_path = tmp_path / "vectors.npy"
    arguments = DEFAULT_TEXT_ENCODER, RECORDING_PATH, output_path
    # A separate cache directory prevents reuse of the single-device vectors.
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "SODA_JAX_CACHE": tmp_path}
    command = [sys.executable, "-c", FOUR_DEVICE_SCRIPT, *arguments]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=200)
    expected = embed_recorded_texts(recording, "float32")
    np.testing.assert_allclose(np.load(output_path), expected, atol=1e-5)


@pytest.fixture
def encoded_batches(monkeypatch, tmp_path):
    """The batches passed to a fake sentence-transformers, which embeds a text as its length."""
    batches = []

    class FakeModel:
        def __init__(self, name, revision):
            assert (name, revision) == (str(tmp_path), None)

        def float(self):
            return self

        def encode(self, texts):
            batches.append(texts)
            return [[len(text)] for text in texts]

    fake_module = types.SimpleNamespace(SentenceTransformer=FakeModel)
    monkeypatch.setitem(sys.modules, "sentence_transformers", fake_module)
    return batches


def embed_with_model(model, *texts):
    return embed_texts(resolve_text_encoder(str(model)), texts, "auto", Mesh.create()).tolist()


def test_embed_texts_encodes_duplicates_once(encoded_batches, tmp_path):
    assert embed_with_model(tmp_path, "bb", "a", "bb") == [[2], [1], [2]]
    assert encoded_batches == [["a", "bb"]]


def test_embed_texts_reuses_cache_for_same_set_of_texts(encoded_batches, tmp_path):
    embed_with_model(tmp_path, "bb", "a", "bb")
    assert embed_with_model(tmp_path, "a", "bb") == [[1], [2]]
    assert encoded_batches == [["a", "bb"]]


def test_embed_texts_invalidates_cache_when_model_files_change(encoded_batches, tmp_path):
    embed_with_model(tmp_path, "a", "bb")
    (tmp_path / "model.safetensors").write_text("new weights")
    embed_with_model(tmp_path, "a", "bb")
    assert len(encoded_batches) == 2


def test_embed_texts_names_missing_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(SodaError, match=r"\[sentence-transformers\]"):
        embed_with_model(tmp_path, "a")


@pytest.mark.parametrize("model", ["test/model", f"test/model@{'a' * 40}"])
def test_embed_texts_reports_download_failure(model, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError("connection reset")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail_download)
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", fail_download)
    with pytest.raises(SodaError, match=rf"{model} could not be fetched \(connection reset\)"):
        embed_with_model(model, "a")


def test_resolve_text_encoder_pins_the_default_without_a_request(monkeypatch):
    monkeypatch.delattr(huggingface_hub.HfApi, "repo_info")
    assert len(resolve_text_encoder(DEFAULT_TEXT_ENCODER).revision) == 40


@pytest.mark.parametrize(
    ("name", "changes_revision"),
    [("config.json", True), ("1_Dense/weights", True), ("README.md", False), ("logs/0", False)],
)
def test_resolve_text_encoder_hashes_only_model_files(name, changes_revision, tmp_path):
    (tmp_path / "modules.json").write_text('[{"path": ""}, {"path": "1_Dense"}]')
    (tmp_path / name).parent.mkdir(exist_ok=True)
    revisions = set()
    for content in ("a", "b", "a"):
        (tmp_path / name).write_text(content)
        revisions.add(resolve_text_encoder(str(tmp_path)).revision)
    assert len(revisions) == 1 + changes_revision
