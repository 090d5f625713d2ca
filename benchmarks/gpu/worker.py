"""The process of one task: `python -m gpu.worker DATA DIRECTORY START_TIME [ADD_ON...]`."""

import contextlib
import sys
from pathlib import Path

from harness.process import configure_process

from gpu.plan import TASKS
from gpu.task import Context, run_task

if __name__ == "__main__":
    data, directory, start_time, *add_ons = sys.argv[1:]
    context = Context(Path(data), Path(directory), add_ons, float(start_time))
    task = TASKS[context.directory.name]
    with contextlib.nullcontext() if task.runs_command else configure_process():
        run_task(task, context)
