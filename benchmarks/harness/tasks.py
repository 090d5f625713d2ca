"""Runs a plan of resumable tasks. Any count of workers can share it, through file locks."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from soda_jax.config.recipe import Recipe
from soda_jax.errors import SodaError
from soda_jax.io.filesystem import write_atomically
from soda_jax.io.locks import acquire_lock
from soda_jax.workflows.run_store import RunStore
from soda_jax.workflows.sweep import RecipeFactory, Settings

_POLL_INTERVAL_SECONDS = 5


class TaskBlocked(Exception):
    """Another worker holds the lock of a result that the task needs."""


def run_tasks(tasks: Iterable[Callable[[], object]]) -> None:
    """Always run the earliest task that is not blocked. Return once all have completed."""
    pending = list(tasks)
    while pending:
        for task in pending:
            with contextlib.suppress(TaskBlocked):
                task()
                pending.remove(task)
                break
        else:
            time.sleep(_POLL_INTERVAL_SECONDS)


def create_recipes(gin_files: Sequence[str], settings: Settings, seed_count: int) -> list[Recipe]:
    """Create a recipe per seed. A setting without effect is an error, since it fakes a result."""
    factory = RecipeFactory(gin_files, seed_count=seed_count)
    factory.check_settings_are_active([settings])
    return factory.create_recipes(settings)


def train_runs(
    store: RunStore, recipes: Sequence[Recipe], blocking: bool = False
) -> tuple[Path, ...]:
    """Train or resume a run for every recipe, and return the finished runs."""
    outcome = store.train_recipes(recipes, blocking)
    if outcome.status == "busy":
        raise TaskBlocked
    if outcome.error:
        raise SodaError(f"A run failed ({outcome.error}); fix the cause and repeat the command.")
    return outcome.runs


def load_or_compute(path: Path, compute_result: Callable[[], Any]) -> Any:
    """Return the JSON value at `path`, which the first worker to need it computes and stores."""
    with acquire_lock(path.with_suffix(".lock"), blocking=False) as is_acquired:
        if not path.exists():
            if not is_acquired:
                raise TaskBlocked
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(compute_result(), default=np.ndarray.tolist))
    return json.loads(path.read_text())
