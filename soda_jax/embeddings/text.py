"""Cached text embeddings from one revision of a model on the Hugging Face hub or in a directory."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub import constants
from jaxtyping import Float

from soda_jax.embeddings import sentence_t5
from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.io.filesystem import get_cache_directory, write_atomically
from soda_jax.runtime.cluster import all_reduce_max, run_on_leader
from soda_jax.runtime.mesh import Mesh

SENTENCE_T5_BASE = "sentence-transformers/sentence-t5-base"
_DEFAULT_REVISIONS = {SENTENCE_T5_BASE: "fc5d4628481afbbaaacd7af6bb07cf9d3865f781"}
_DIRECTORY_REVISION_PREFIX = "sha256:"
# The hub's HTTP client raises OverflowError on a timeout above 2**31 milliseconds.
_MAX_TIMEOUT_SECONDS = 2_000_000


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    name: str
    """A hub repository or a directory."""
    revision: str
    """The repository's commit hash, or a digest of the directory's model files."""
    uses_default_prompt: bool = True

    @property
    def is_local(self) -> bool:
        return self.revision.startswith(_DIRECTORY_REVISION_PREFIX)

    def fetch_files(self, *patterns: str) -> Path:
        """Return the model's directory, downloading the files that match `patterns` if needed."""
        if self.is_local:
            return Path(self.name)
        with _access_hub(f"{self.name}@{self.revision}"):
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(patterns)
                )
            )


@contextlib.contextmanager
def _access_hub(model: str) -> Iterator[None]:
    """Limit `HF_HUB_ETAG_TIMEOUT`, which overrides any argument, and wrap the hub's errors."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        yield
    except Exception as error:
        raise SodaError(
            f"The text encoder {model} could not be fetched ({get_first_line(error)}); "
            "check its name and the network, set VectorConfig.text_encoder to a local directory, "
            "or prepare the data with `vectors`."
        ) from error


def _hash_model_files(directory: Path) -> str:
    """Hash the contents of the top-level files and of the modules, except documentation."""
    paths = set(directory.iterdir())
    for module in sentence_t5.read_config(directory, "modules.json"):
        if module.get("path"):
            paths.update((directory / module["path"]).rglob("*"))
    digests = {}
    for path in sorted(paths):
        if path.is_file() and not path.name.startswith(".") and path.suffix != ".md":
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            digests[path.relative_to(directory).as_posix()] = digest
    return _DIRECTORY_REVISION_PREFIX + hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def resolve_text_encoder(model: str, revision: str | None = None) -> TextEncoder:
    """Pin `model` to one revision on all hosts.

    Args:
        model: A directory, a hub repository, or `repository@revision`.
        revision: The `TextEncoder.revision` that earlier vectors have, if any.

    Raises:
        SodaError: If the hub cannot resolve `model`, or a directory does not have `revision`.
    """
    if revision and revision.startswith(_DIRECTORY_REVISION_PREFIX):
        require(
            Path(model).is_dir() and _hash_model_files(Path(model)) == revision,
            f"The text encoder in {Path(model).resolve()} is missing or differs from the one that "
            "embedded the run's items; restore its files, or train a new run.",
        )
        return TextEncoder(model, revision)
    if not revision and Path(model).is_dir():
        return TextEncoder(model, run_on_leader(lambda: _hash_model_files(Path(model))))
    name, _, reference = model.partition("@")

    def resolve_commit() -> str:
        with _access_hub(model):
            requested = reference or _DEFAULT_REVISIONS.get(name)
            return huggingface_hub.resolve_revision(name, revision=requested).resolved

    return TextEncoder(name, revision or run_on_leader(resolve_commit))


def _get_cache_path(encoder: TextEncoder, precision: str, texts: Sequence[str]) -> Path:
    key = json.dumps([dataclasses.astuple(encoder), precision, texts])
    return get_cache_directory() / "embeddings" / f"{hashlib.sha256(key.encode()).hexdigest()}.npy"


def _compute_embeddings(
    encoder: TextEncoder, texts: Sequence[str], precision: str, mesh: Mesh
) -> Float[np.ndarray, "text dim"]:
    directory = encoder.fetch_files("*.json")
    prompt = sentence_t5.read_default_prompt(directory) if encoder.uses_default_prompt else ""
    if sentence_t5.is_sentence_t5(directory, prompt):
        directory = encoder.fetch_files("*.json", "*model.safetensors")
        if (directory / "model.safetensors").is_file():
            prompted_texts = [prompt + text for text in texts]
            return sentence_t5.embed_with_sentence_t5(directory, prompted_texts, precision, mesh)
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise SodaError(
            f"{encoder.name} is not a Sentence-T5 model in safetensors; to use it, install the "
            "extra: pip install '.[sentence-transformers]'."
        ) from error
    model = SentenceTransformer(
        encoder.name, revision=None if encoder.is_local else encoder.revision
    )
    return np.asarray(model.float().encode(list(texts)), np.float32)


def embed_texts(
    encoder: TextEncoder, texts: Sequence[str], precision: str, mesh: Mesh
) -> Float[np.ndarray, "text dim"]:
    """Embed `texts`. Duplicates are embedded once, and so get identical vectors."""
    rows_by_text = {text: row for row, text in enumerate(sorted(set(texts)))}
    cache_path = _get_cache_path(encoder, precision, list(rows_by_text))
    # Embedding is a collective operation, so a cache miss on any host applies to all.
    if any(all_reduce_max(not cache_path.exists())):
        with write_atomically(cache_path) as path:
            np.save(path, _compute_embeddings(encoder, list(rows_by_text), precision, mesh))
    return np.load(cache_path)[[rows_by_text[text] for text in texts]]
