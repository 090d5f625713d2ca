"""Reads a run's `metrics.jsonl`, which has one line per epoch."""

import json
from pathlib import Path
from typing import Any

from soda_jax.io.manifests import wrap_read_errors

METRICS_FILE, HEALTH_FILE = "metrics.jsonl", "tokenizer_health.json"
SELECTION_METRIC = "valid_ndcg@10"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    with wrap_read_errors(run, "train"):
        return [json.loads(line) for line in (run / METRICS_FILE).read_text().splitlines()]


def read_validations(run: Path) -> list[dict[str, float]]:
    return [line for line in read_metrics(run) if SELECTION_METRIC in line]


def read_best_validation(run: Path) -> dict[str, float]:
    """Return the metrics of the epoch whose model the run exported."""
    return max(read_validations(run), key=lambda line: line[SELECTION_METRIC])
