"""Saves and loads a run's tokenizer, model and scorers, each as its recorded class."""

from typing import Any

import numpy as np
from flax import nnx

from soda_jax.config.registry import ConfigRecord, deserialize_config, serialize_config
from soda_jax.errors import SodaError, require
from soda_jax.io.arrays import load_arrays, save_arrays, save_tables
from soda_jax.io.manifests import wrap_read_errors
from soda_jax.layers.weights import Weights
from soda_jax.models.backbone import BackboneConfig
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.mixer import Mixer
from soda_jax.retrieval.rescoring import Rescorer
from soda_jax.retrieval.scorers import Scorer, Tables
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.migrations import migrate_model_arrays
from soda_jax.tokenization.tokenizer import Tokenizer, TokenizerConfig

MODEL_FILE, _TOKENIZER_FILE = "recommender.safetensors", "tokenizer.safetensors"
# The tables of scorers that do not read the model, and of those that do.
_DATA_TABLES, _MODEL_TABLES = "evidence", "scorers"


def save_data_scorer_tables(directory: RunDirectory, tables: Tables) -> None:
    save_tables(directory.path / f"{_DATA_TABLES}.safetensors", tables)


def load_data_scorer_tables(directory: RunDirectory) -> Tables | None:
    path = directory.path / f"{_DATA_TABLES}.safetensors"
    return load_arrays(path) if path.exists() else None


def save_models(
    directory: RunDirectory,
    tokenizer: Weights[Tokenizer] | None,
    model: Weights[SequenceModel],
    rescorer: Rescorer | None,
    exclude_seen: bool,
) -> None:
    """Write the host arrays of the trained models, and then mark the run as finished."""
    module = model.to_module()
    fields: dict[str, Any] = {
        "backbone": serialize_config(module.backbone.config),
        "sizes": module.backbone.sizes,
        "heads": module.heads,
        "exclude_seen": exclude_seen,
    }
    save_arrays(directory.path / MODEL_FILE, model.arrays)
    if tokenizer:
        save_arrays(directory.path / _TOKENIZER_FILE, tokenizer.arrays)
        fields["tokenizer"] = serialize_config(tokenizer.to_module().config)
    if rescorer:
        owners = {type(scorer).__name__ for scorer in rescorer.scorers if scorer.reads_model}
        tables = {name: x for name, x in rescorer.tables.items() if name.split(".")[0] in owners}
        save_tables(directory.path / f"{_MODEL_TABLES}.safetensors", tables)
        fields["scorers"] = _serialize_scorers(rescorer)
        fields["mixers"] = [mixer.to_json() for mixer in rescorer.mixers]
        fields["scorer_files"] = [_DATA_TABLES, _MODEL_TABLES]
    directory.update_manifest(finished=True, **fields)


def _serialize_scorers(rescorer: Rescorer) -> dict[str, ConfigRecord]:
    """Each record shows its features' mean weights. Loading reads the mixers instead."""
    mean_weights = np.mean([mixer.weights for mixer in rescorer.mixers], axis=0)
    weights, records = iter(mean_weights.tolist()), {}
    for scorer in rescorer.scorers:
        record = records[type(scorer).__name__] = serialize_config(scorer)
        record["weights"] = {feature: next(weights) for feature in scorer.priors}
    return records


def load_model(directory: RunDirectory) -> Weights[SequenceModel]:
    manifest = directory.read_finished_manifest()
    with wrap_read_errors(directory.path, "train"):
        config = deserialize_config(manifest.backbone, BackboneConfig)  # type: ignore[arg-type]

    def build_model(rngs: nnx.Rngs) -> SequenceModel:
        assert manifest.sizes and manifest.heads
        return SequenceModel(config.build(manifest.sizes, rngs), manifest.heads, rngs)

    arrays = migrate_model_arrays(load_arrays(directory.path / MODEL_FILE))
    return Weights.create_abstract(build_model).load_arrays(arrays, str(directory))


def load_tokenizer(directory: RunDirectory) -> Weights[Tokenizer]:
    manifest = directory.read_finished_manifest()
    if manifest.tokenizer is None or manifest.sizes is None:
        raise SodaError(f"{directory} has no tokenizer and no semantic IDs; give another run.")
    with wrap_read_errors(directory.path, "train"):
        config = deserialize_config(manifest.tokenizer, TokenizerConfig)
    vector_dim = manifest.sizes.vector_dim
    abstract = Weights.create_abstract(lambda rngs: config.build(vector_dim, rngs))
    return abstract.load_arrays(load_arrays(directory.path / _TOKENIZER_FILE), str(directory))


def load_rescorer(directory: RunDirectory) -> Rescorer | None:
    manifest = directory.read_finished_manifest()
    if not manifest.scorers:
        return None
    with wrap_read_errors(directory.path, "train"):
        scorers = tuple(deserialize_config(record, Scorer) for record in manifest.scorers.values())
        for scorer, record in zip(scorers, manifest.scorers.values(), strict=True):
            require(
                list(scorer.priors) == list(record["weights"]),
                f"{record['class']} had the features {', '.join(record['weights'])} in training; "
                "restore its priors, or train again.",
            )
        tables: Tables = {}
        for name in manifest.scorer_files:
            tables |= load_arrays(directory.path / f"{name}.safetensors")
        return Rescorer(scorers, tables, tuple(map(Mixer.from_json, manifest.mixers)))
