"""The parts, the most valuable first."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from study.plan import METHODS, PAIRS

from gpu.rates import measure_search_rates, measure_training_rates
from gpu.task import Task
from gpu.trainings import run_sweep, time_epochs, time_trials, train_and_evaluate


class Part(NamedTuple):
    tasks: tuple[Task, ...]
    is_concurrent: bool = False
    """Whether its tasks share the device. Their times are then upper limits."""


METHOD_TITLES = {Path(METHODS[title].gin_file).stem: title for pair in PAIRS for title in pair}
"""By task name, which is also the stem of the method's gin file."""

_ONE_PASS = "soda_tiger.gin", "one_pass.gin"
# The gin files and the epochs of a trial.
_LAYOUTS = {"published": (("soda_tiger.gin",), 3), "one_pass": (_ONE_PASS, 20)}
_TRIAL_GRIDS = {
    1: ("SODA_WEIGHT=1e-2",),
    16: ("SODA_WEIGHT=1e-5,1e-4,1e-3,1e-2", "SODA_TAU=1e-3,1e-2,1e-1,1.0"),
}


def _create_training_task(name: str, **options: bool) -> Task:
    return Task(name, partial(train_and_evaluate, gin_file=f"{name}.gin"), **options)


PARTS = {
    "speed": Part(
        (Task("training_rates", measure_training_rates), Task("search_rates", measure_search_rates))
    ),
    "epochs": Part(
        tuple(
            Task(f"epochs_{name}", partial(time_epochs, gin_file=f"{name}.gin"), is_cold=True)
            for name in ("tiger", "soda_tiger")
        )
    ),
    "trials": Part(
        tuple(
            Task(
                f"trials_{layout}_{trial_count}",
                partial(time_trials, gin_files=gin_files, grid=grid, epoch_count=epoch_count),
                runs_command=True,
            )
            for layout, (gin_files, epoch_count) in _LAYOUTS.items()
            for trial_count, grid in _TRIAL_GRIDS.items()
        )
    ),
    "grid": Part(
        (
            Task(
                "grid",
                partial(run_sweep, gin_files=_ONE_PASS, grid=("soda_paper",)),
                is_cold=True,
                is_resumable=True,
                runs_command=True,
            ),
        )
    ),
    "methods": Part(
        tuple(_create_training_task(name, is_resumable=True) for name in METHOD_TITLES),
        is_concurrent=True,
    ),
    "default": Part((_create_training_task("default", is_cold=True, is_resumable=True),)),
    "tiger_paper": Part((_create_training_task("tiger_paper", is_resumable=True),)),
}
TASKS = {task.name: task for part in PARTS.values() for task in part.tasks}
