"""Measurements of `soda_jax.train` and of the `sweep` command."""

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any

import soda_jax
from gpu.task import Context, Result
lazy from soda_jax.cli.main import main as run_command
lazy from soda_jax.runs.metrics_log import read_best_validation, read_metrics, read_validations

# An alternating recipe fine-tunes in the last epoch, and SODA's loss starts in the first.
_SCHEDULED_EPOCH_COUNT, _TIMED_EPOCH_COUNT = 10, 8


class _EpochsTimed(Exception):
    """Raised by the metrics callback to stop the run."""


def summarize_epochs(end_times: Sequence[float], second_epoch_seconds: float) -> Result:
    """Return the time to the first recommender step, and the wall time of a later epoch.

    Args:
        end_times: Seconds from the start of the process to the end of each recommender epoch.
        second_epoch_seconds: The duration of the second epoch's recommender steps. Metrics arrive
            once an epoch, so the first step is dated to that long before the first epoch's end.
    """
    intervals = [end - start for start, end in itertools.pairwise(end_times[1:])]
    return {
        "first_step_seconds": end_times[0] - second_epoch_seconds,
        "epoch_seconds": statistics.median(intervals),
        "end_times": end_times,
    }


def time_epochs(context: Context, gin_file: str) -> Result:
    """Time a run's start, and its epochs with any tokenizer epoch and ID assignment between them.

    No timed epoch validates: that costs every method the same, and would bias their ratio to 1.
    """
    settings = dict.fromkeys(("EPOCHS", "Recipe.validate_every"), _SCHEDULED_EPOCH_COUNT)
    recipe = soda_jax.load_recipe(gin_file, *context.add_ons, **settings)
    end_times, durations = [], []

    def record_epoch(line: dict[str, Any]) -> None:
        if line["phase"] == "recommender":
            end_times.append(context.get_elapsed_seconds())
            durations.append(line["seconds"])
            if len(end_times) == _TIMED_EPOCH_COUNT:
                raise _EpochsTimed

    with contextlib.suppress(_EpochsTimed):
        run = context.directory / "run"
        soda_jax.train(context.data, run, recipe, metrics_callback=record_epoch)
    return summarize_epochs(end_times, durations[1])


def run_sweep(
    context: Context,
    gin_files: Sequence[str],
    grid: Sequence[str],
    overrides: Sequence[str] = (),
    name: str = "sweep",
) -> Result:
    """Run or resume the `sweep` command, and return its trial counts and its best trial."""
    out = context.directory / name
    status = run_command(
        [
            "sweep",
            f"--data={context.data}",
            f"--out={out}",
            *(f"--gin_file={gin_file}" for gin_file in (*gin_files, *context.add_ons)),
            *(f"--grid={line}" for line in grid),
            *(f"--gin.{override}" for override in overrides),
        ]
    )
    if status:
        raise SystemExit(status)
    results = json.loads((out / "sweep.json").read_text())
    return {
        "trial_count": len(results["trials"]),
        "finished_count": sum(trial["status"] == "finished" for trial in results["trials"]),
        "best": results["best"],
    }


def time_trials(
    context: Context, gin_files: Sequence[str], grid: Sequence[str], epoch_count: int
) -> Result:
    """Time a sweep after an identical one has compiled its programs.

    Tokenizer pretraining is omitted: trials share it, so it would bias their ratio to 1.
    """
    overrides = f"EPOCHS={epoch_count}", "TOKENIZER_EPOCHS=0"
    run_sweep(context, gin_files, grid, overrides, "warm-up")
    start_time = time.perf_counter()
    result = run_sweep(context, gin_files, grid, overrides)
    return result | {"sweep_seconds": time.perf_counter() - start_time}


def train_and_evaluate(context: Context, gin_file: str) -> Result:
    """Train or resume a recipe, and return its test metrics with seen items ranked."""
    run, recipe = context.directory / "run", soda_jax.load_recipe(gin_file, *context.add_ons)
    soda_jax.train(context.data, run, recipe)
    last_epoch = read_metrics(run)[-1]["epoch"]
    return {
        "last_epoch": last_epoch,
        "best_epoch": read_best_validation(run)["epoch"] if read_validations(run) else last_epoch,
        "test": soda_jax.evaluate(soda_jax.Recommender(run), baselines=False),
    }
