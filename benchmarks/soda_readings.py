"""Trains or resumes each reading of SODA and its TIGER baseline, and prints one table of them.

python benchmarks/soda_readings.py DATA OUT --page docs/accuracy.md
"""

import argparse
from functools import partial
from pathlib import Path

from harness.process import configure_process
lazy from harness.markdown import replace_blocks
lazy from harness.tasks import run_tasks
lazy from study.readings import ReadingStudy, list_readings

lazy from soda_jax.workflows.run_store import RunStore

# With fewer, SODA-T has no epoch for its fine-tuning stage.
_MIN_WEAK_EPOCHS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A prepared dataset.")
    parser.add_argument("out", type=Path, help="Holds the runs. Several workers may share it.")
    parser.add_argument("--page", type=Path, help="Replace the soda-readings block of this page.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=20, help="Overrides the gin files' EPOCHS.")
    parser.add_argument("--weak_epochs", type=int, help="By default, a quarter of --epochs.")
    parser.add_argument("--gin_file", action="append", default=[], help="An add-on for every row.")
    parser.add_argument(
        "--finished_only", action="store_true", help="Train nothing, and use the finished seeds."
    )
    arguments = parser.parse_args()
    weak_epochs = arguments.weak_epochs
    if weak_epochs is None:
        weak_epochs = max(arguments.epochs // 4, _MIN_WEAK_EPOCHS)
    if not _MIN_WEAK_EPOCHS <= weak_epochs < arguments.epochs:
        parser.error(
            f"--weak_epochs is {weak_epochs} and --epochs is {arguments.epochs}; "
            f"expected {_MIN_WEAK_EPOCHS} <= --weak_epochs < --epochs"
        )

    with configure_process():
        readings = list_readings(arguments.epochs, weak_epochs)
        store = RunStore(arguments.out, arguments.data)
        study = ReadingStudy(store, readings, arguments.gin_file, arguments.seeds)
        if not arguments.finished_only:
            run_tasks(partial(study.train_seed, index) for index in range(arguments.seeds))

        def write_table() -> None:
            table = study.format_finished_runs()
            print(table)
            if arguments.page:
                replace_blocks(arguments.page, {"soda-readings": table})

        run_tasks([write_table])  # Waits if another worker is scoring a run.


if __name__ == "__main__":
    main()
