"""All knowledge of earlier stored formats. Migration is in memory, and rewrites no file."""

import ast
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from jaxtyping import Int

from soda_jax.config.fields import is_config, iterate_config_fields
from soda_jax.config.recipe import Recipe
from soda_jax.config.registry import BUILT_IN_MODULE, is_built_in
from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences
from soda_jax.data.strings import Strings
from soda_jax.embeddings.content import ContentSource, get_content_source
from soda_jax.embeddings.sentence_t5 import read_config
from soda_jax.embeddings.text import TextEncoder, resolve_text_encoder
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.embeddings.whitening import find_distinct_rows
from soda_jax.errors import SodaError
from soda_jax.io.arrays import load_arrays
from soda_jax.io.manifests import read_manifest
from soda_jax.retrieval.mixer import Mixer, MixerRecord

logger = logging.getLogger(__name__)

_FORMAT_4_CLASSES = {
    *("GeneratorConfig", "SasRecConfig", "T5Config", "RqVaeConfig"),
    *("Decoder", "ItemHead", "Successors", "Similarity", "Frequency", "Repeats"),
}
# Up to format 4, the heads were attributes of the backbone.
_FORMAT_4_HEAD_NAMES = {
    "history_projection": "to_latent",
    "preference_projection": "to_preference",
    "item_query": "to_query",
}
_FORMAT_4_PROGRESS_FIELDS = {
    "sums": "loss_sums",
    "metrics_lines": "metrics_line_count",
    "best_mixing": "best_scorer_weights",
}
_SETTINGS_SINCE_FORMAT_6 = {
    "Recipe.generator.elapsed_time": "False",
    "Recipe.mixer_width": "0",
    "Recipe.refit_share": "0.0",
}
_ADDED_SETTINGS = {
    "Recipe.vectors.raw": "False",
    "Recipe.pretraining.fit_on_one_batch": "False",
    "Recipe.pretraining.id_checkpoints": "1",
    "Recipe.pretraining.id_checkpoint_every": "1",
    "Recipe.total_steps": "0",
    "Recipe.budget_minutes": "0.0",
}
# By class, since one can be at any path or absent.
_ADDED_CLASS_SETTINGS = {
    "Soda": {"plus_distance": "False"},
    "SequenceItemAlignment": {"plus_distance": "False"},
    "Stage": {"distillation": "None", "min_improvement": "0.0"},
    "RqVaeConfig": {"max_siblings": "0"},
    "GeneratorConfig": {"id_sets": "1"},
    "Muon": {"decay_start": "0"},
}
_UNRECORDED_CONTENT = {"unrecorded": ""}
_CATEGORY_FIELD = re.compile(r"(?:^|\. )categories: (.*?)\.(?: description: |$)")


def migrate_manifest(manifest: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Convert the contents of `directory`'s `run.json` to the current format."""
    manifest = dict(manifest)
    format_version = manifest.pop("format_version")
    if format_version < 5:
        manifest = _migrate_to_format_5(manifest, directory)
    if format_version < 6:
        records = manifest.get("scorers", {}).values()
        weights = [weight for record in records for weight in record["weights"].values()]
        manifest["mixers"] = _create_linear_mixers(weights)
    return manifest | {"settings": _add_missing_settings(manifest["settings"])}


def _add_missing_settings(settings: dict[str, str]) -> dict[str, str]:
    defaults = _ADDED_SETTINGS | {
        f"{path}.{name}": value
        for path, class_name in settings.items()
        for name, value in _ADDED_CLASS_SETTINGS.get(class_name, {}).items()
    }
    return settings | {path: value for path, value in defaults.items() if path not in settings}


def _create_linear_mixers(weights: list[float] | None) -> list[MixerRecord]:
    """Up to format 5, a score was one weighted sum."""
    return [Mixer.from_weights(weights).to_json()] if weights else []


def _migrate_to_format_5(manifest: dict[str, Any], directory: Path) -> dict[str, Any]:
    manifest.setdefault("content", _UNRECORDED_CONTENT)
    manifest["scorers"] = {
        name: _create_record(name, entry["settings"]) | {"weights": entry["weights"]}
        for name, entry in manifest.get("scorers", {}).items()
    }
    manifest.setdefault("scorer_files", ["scorers"] if manifest["scorers"] else [])
    if manifest["finished"]:
        manifest |= _migrate_models(manifest, directory)
    return {name: value for name, value in manifest.items() if name not in ("network", "generator")}


def _create_record(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Up to format 4, the module of a user's class was not recorded."""
    module = BUILT_IN_MODULE if name in _FORMAT_4_CLASSES else None
    return {"class": name, "module": module, "settings": settings}


def _migrate_models(manifest: dict[str, Any], directory: Path) -> dict[str, Any]:
    settings, sizes = dict(manifest["generator"]), manifest["sizes"]
    if "t5" in settings:
        settings["t5"] = _create_record("T5Config", settings["t5"])
    has_tokenizer = manifest.get("network") != "SasRec"
    return {
        "backbone": _create_record(manifest["settings"]["Recipe.generator"], settings),
        "tokenizer": _infer_tokenizer(directory) if has_tokenizer else None,
        "sizes": {
            "item_count": pq.read_metadata(directory / "items.parquet").num_rows,
            "id_length": sizes["id_length"],
            "codebook_size": sizes["codebook_size"],
            "vector_dim": sizes["vector_dim"] * has_tokenizer,
        },
        "heads": {
            "latent_dim": sizes["latent_dim"] * has_tokenizer,
            "preference_dim": sizes.get("preference_dim", 0),
            "has_item_head": sizes.get("item_head", False),
        },
    }


def _infer_tokenizer(directory: Path) -> dict[str, Any]:
    """Up to format 4, every tokenizer was stored as an RQ-VAE's weights, without a config."""
    arrays = load_arrays(directory / "tokenizer.safetensors")
    layer_count = sum(name.startswith("encoder") and name.endswith("bias") for name in arrays)
    layers = [len(arrays[f"encoder.layers.{index}.bias"]) for index in range(layer_count)]
    levels, codebook_size, _ = arrays["codebooks"].shape
    settings = {"layers": layers, "levels": levels, "codebook_size": codebook_size}
    return _create_record("RqVaeConfig", settings)


def migrate_model_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
    if any(name.startswith("backbone.") for name in arrays):
        return dict(arrays)
    head_names = {old: new for new, old in _FORMAT_4_HEAD_NAMES.items()}
    migrated = {}
    for name, array in arrays.items():
        module, dot, rest = name.partition(".")
        migrated[head_names.get(module, f"backbone.{module}") + dot + rest] = array
    return migrated


def migrate_item_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the zero vectors that SASRec had, and add the index that formats 1 to 3 lack."""
    migrated = dict(arrays)
    if "mean" not in arrays:
        migrated.pop("vectors", None)
    elif "distinct" not in arrays:
        migrated["distinct"] = find_distinct_rows(arrays["vectors"])
    return migrated


def migrate_changes(
    files: Sequence[Mapping[str, np.ndarray]], trained_ids: Strings
) -> dict[str, np.ndarray]:
    """Up to format 7, withdrawals were item indices, and a refit could have a file of its own."""
    titles: dict[str, str] = {}
    withdrawn_ids, parts = [], []
    for arrays in files:
        added_ids, added_titles = json.loads(arrays["names"].tobytes())
        new_mask = np.array([item_id not in titles for item_id in added_ids], bool)
        titles = titles | dict(zip(added_ids, added_titles, strict=True)) | titles
        item_ids = trained_ids + added_ids
        withdrawn_ids += item_ids[np.asarray(arrays["withdrawn"])]
        if new_mask.any():
            indices = (trained_ids + list(titles)).find_indices(item_ids)
            neighbors = indices[arrays["neighbours"]]
            tables = arrays["vectors"], neighbors, arrays["cosines"], arrays["stand_ins"]
            parts.append([table[new_mask] for table in tables])
    records = {"withdrawn_ids": list(dict.fromkeys(withdrawn_ids))}
    if titles:
        records["0/names"] = [list(titles), list(titles.values())]
    migrated = {key: np.frombuffer(json.dumps(x).encode(), np.uint8) for key, x in records.items()}
    names = "0/vectors", "0/neighbors", "0/cosines", "0/substitutes"
    return migrated | dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=False))


def migrate_progress(progress: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint's progress record. It keeps the checkpoint's `format_version`."""
    renamed = {_FORMAT_4_PROGRESS_FIELDS.get(name, name): value for name, value in progress.items()}
    if "best_scorer_weights" in renamed:
        renamed["best_mixers"] = _create_linear_mixers(renamed.pop("best_scorer_weights"))
    return {"format_version": 4} | renamed


def get_checkpoint_key(key: str, format_version: int) -> str:
    """Return the name under which a checkpoint of `format_version` stores the array `key`."""
    if format_version >= 5:
        return key
    key = re.sub(r"^(best\.)?ids$", r"\1catalogue.ids", key)
    key = re.sub(r"^best\.model\.", "best.generator.", key).replace(".backbone.", ".")
    return ".".join(_FORMAT_4_HEAD_NAMES.get(part, part) for part in key.split("."))


def migrate_dataset(dataset: Dataset) -> Dataset:
    """Up to format 4, categories were stored only within the item texts."""
    if dataset.categories is not None:
        return dataset
    matches = map(_CATEGORY_FIELD.search, dataset.texts)
    return dataclasses.replace(dataset, categories=[match[1] if match else "" for match in matches])


def recover_content_source(
    content: ContentSource, settings: Mapping[str, str], load_dataset: Callable[[], Dataset]
) -> ContentSource:
    """Formats 1 to 3 do not record it, so it follows from the settings and the data."""
    if content != _UNRECORDED_CONTENT:
        return content
    fields = {
        field.name: ast.literal_eval(setting)
        for field in dataclasses.fields(VectorConfig)
        if (setting := settings.get(f"Recipe.vectors.{field.name}"))
    }
    return get_content_source(load_dataset(), VectorConfig(**fields))


def recover_text_encoder(model: str, revision: str | None) -> TextEncoder:
    """Return the encoder of a run's vectors, even if they were stored without its revision.

    Those were embedded without the default prompt by a model that has pooling flags, unless
    sentence-transformers ran it, which ignores `uses_default_prompt`.
    """
    encoder = resolve_text_encoder(model, revision)
    if revision:
        return encoder
    logger.warning(
        "The run does not record the revision of %s, so new items use %s. If the model has changed "
        "since training, train a new run.",
        model,
        encoder.revision,
    )
    pooling_config = read_config(encoder.fetch_files("*.json"), "1_Pooling/config.json")
    return dataclasses.replace(encoder, uses_default_prompt="pooling_mode" in pooling_config)


def recover_item_counts(
    counts: Int[np.ndarray, " item"] | None,
    scorer_tables: Mapping[str, Any],
    load_training_events: Callable[[], Sequences],
    item_count: int,
) -> Int[np.ndarray, " item"] | None:
    """Formats 1 to 3 do not store them. Return None if no scorer has them and the data is gone."""
    if counts is not None:
        return counts
    if "Frequency.all" in scorer_tables:
        return np.rint(np.expm1(scorer_tables["Frequency.all"], dtype=float)).astype(np.int64)
    try:
        return load_training_events().count_items(item_count)
    except SodaError:
        return None


class EarlierSweepRuns:
    """Finds the runs that a sweep of an earlier format named, by digests of other fields."""

    def __init__(self, directory: Path, data_fingerprint: str):
        manifests = {x.parent: read_manifest(x, "train") for x in directory.glob("*/run.json")}
        self._runs = {
            frozenset(_add_missing_settings(manifest["settings"]).items()): run
            for run, manifest in manifests.items()
            if manifest["data_fingerprint"] == data_fingerprint
        }

    def find_run(self, recipe: Recipe) -> Path | None:
        """Only equal settings of built-in classes match. `recipe` must be sized."""
        classes = (type(value) for _, value in iterate_config_fields(recipe) if is_config(value))
        if recipe.initial_weights or not all(map(is_built_in, classes)):
            return None
        settings = recipe.get_settings().items() - _SETTINGS_SINCE_FORMAT_6.items()
        return self._runs.get(frozenset(settings))
