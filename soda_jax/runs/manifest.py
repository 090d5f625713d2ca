"""The contents of `run.json`."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

from soda_jax.config.fields import is_config, iterate_config_fields
from soda_jax.config.recipe import Recipe
from soda_jax.config.registry import ConfigRecord, get_module_name
from soda_jax.data.dataset import Dataset
from soda_jax.embeddings.content import ContentSource, get_content_source
from soda_jax.models.catalogue import CatalogueSizes
from soda_jax.models.sequence_model import HeadSizes
from soda_jax.retrieval.mixer import MixerRecord

_RECORDED_PACKAGES = "soda-jax", "jax", "flax", "optax", "orbax-checkpoint", "numpy"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunManifest:
    """The fields from `tokenizer` on are set when the run finishes."""

    finished: bool = False
    versions: dict[str, str]
    data: str = ""
    """The location of the dataset at the latest `train`."""
    data_fingerprint: str
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    holds_out: bool = True
    """False for a refit, which was trained on the validation and test targets too."""
    event_types: list[str] = dataclasses.field(default_factory=list)
    """The names that the `type` column of events indexes."""
    end_time: int | None = None
    """The time of the latest training event; None if the models were given no times."""
    beam: int
    content: ContentSource
    settings: dict[str, str]
    """`Recipe.get_settings`, after automatic sizing."""
    modules: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """The module of each class, by its path in `settings`; None where it is unknown."""
    tokenizer: ConfigRecord | None = None
    backbone: ConfigRecord | None = None
    sizes: CatalogueSizes | None = None
    heads: HeadSizes | None = None
    scorers: dict[str, ConfigRecord] = dataclasses.field(default_factory=dict)
    mixers: list[MixerRecord] = dataclasses.field(default_factory=list)
    scorer_files: list[str] = dataclasses.field(default_factory=list)
    exclude_seen: bool = True
    """Whether recommendations exclude the history by default."""
    changed: bool = False
    """Whether items have been added or withdrawn."""
    version: int = 0
    """Of the model in this directory: 0 for a run and its refit, and from 1 for its updates."""
    serving_version: int = 0
    """Changing it is the atomic switch between versions."""
    updates: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """What each `update` returned, oldest first, including those that were rolled back."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, dataset: Dataset) -> RunManifest:
        return cls(
            versions=_get_versions(),
            data_fingerprint=dataset.fingerprint,
            counts=dataset.counts,
            holds_out=dataset.holds_out,
            event_types=list(dataset.event_types),
            end_time=dataset.training.find_end_time(),
            beam=recipe.beam,
            content=get_content_source(dataset, recipe.vectors) if recipe.uses_vectors else None,
            settings=recipe.get_settings(),
            modules={
                path: get_module_name(type(value))
                for path, value in iterate_config_fields(recipe)
                if is_config(value)
            },
        )

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> RunManifest:
        if fields["beam"] < 1:
            raise ValueError(f"beam is {fields['beam']}")
        if fields["finished"]:
            sizes, heads = CatalogueSizes(**fields["sizes"]), HeadSizes(**fields["heads"])
            fields = {**fields, "sizes": sizes, "heads": heads}
        return cls(**fields)


def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # A bare checkout.
            versions[package] = importlib.metadata.version(package)
    return versions
