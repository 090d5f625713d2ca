"""Reads what a run recorded in training: classes, settings, learning curves and codebook health."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from soda_jax.config.registry import BUILT_IN_MODULE, ConfigRecord
from soda_jax.io.manifests import wrap_read_errors
from soda_jax.runs.directory import REFIT_DIRECTORY, RunDirectory
from soda_jax.runs.metrics_log import (
    HEALTH_FILE,
    SELECTION_METRIC,
    read_best_validation,
    read_metrics,
)
from soda_jax.runtime.progress import format_duration
from soda_jax.tokenization.health import LevelHealth

type Curve = dict[int, float]
"""A metric by epoch."""


class RunMetadata(NamedTuple):
    path: str
    settings: dict[str, str]
    tokenizer: str | None
    backbone: str | None
    scorers: list[str]
    has_refit: bool
    training_time: str
    loss: Curve
    validation: Curve
    tokenizer_loss: Curve
    selected_epoch: int
    health: list[LevelHealth]
    max_entropy: float


def read_run_metadata(directory: RunDirectory) -> RunMetadata:
    manifest = directory.read_finished_manifest()
    with wrap_read_errors(directory.path, "train"):
        lines = read_metrics(directory.path)

        def get_curve(phase: str, metric: str) -> Curve:
            phase_lines = (line for line in lines if line["phase"] == phase and metric in line)
            return {int(line["epoch"]): float(line[metric]) for line in phase_lines}

        loss = get_curve("recommender", "loss")
        validation = get_curve("recommender", SELECTION_METRIC)
        selected_epoch = read_best_validation(directory.path)["epoch"] if validation else len(loss)
        health_path = directory.path / HEALTH_FILE
        levels = json.loads(health_path.read_text()) if health_path.exists() else []
        versions = {f"{name} version": version for name, version in manifest.versions.items()}
        assert manifest.sizes
        return RunMetadata(
            path=str(directory),
            settings=manifest.settings | versions,
            tokenizer=_format_class(manifest.tokenizer) if manifest.tokenizer else None,
            backbone=_format_class(manifest.backbone) if manifest.backbone else None,
            scorers=[_format_class(record) for record in manifest.scorers.values()],
            has_refit=directory.get_subdirectory(REFIT_DIRECTORY).is_finished(),
            training_time=format_duration(sum(line["seconds"] for line in lines)),
            loss=loss,
            validation=validation,
            tokenizer_loss=get_curve("tokenizer", "loss"),
            selected_epoch=int(selected_epoch),
            health=[LevelHealth(**level) for level in levels],
            max_entropy=math.log2(manifest.sizes.codebook_size),
        )


def _format_class(record: ConfigRecord) -> str:
    """Qualify a user's class with its module, if that is known."""
    name, module = record["class"], record["module"]
    return name if module in (None, BUILT_IN_MODULE) else f"{module}.{name}"


def tabulate_settings(runs: Sequence[RunMetadata]) -> dict[str, list[str]]:
    """Return every setting's value in every run; "" where a run lacks the setting."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return {name: [run.settings.get(name, "") for run in runs] for name in names}
