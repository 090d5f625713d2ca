"""Trains or resumes the default recipe's runs, and replaces their tables in a page."""

import argparse
from functools import partial
from pathlib import Path

from harness.process import configure_process
lazy from harness.tasks import run_tasks

from records.plan import COMPARISONS, list_runs
lazy from records.runs import Records
lazy from records.tables import update_page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out", "page"):
        parser.add_argument(f"--{name}", type=Path, required=name != "page")
    datasets = [*COMPARISONS, "Instruments"]
    parser.add_argument("--datasets", nargs="+", choices=datasets, default=datasets)
    parser.add_argument(
        "--finished_only", action="store_true", help="Train nothing for the datasets' main tables."
    )
    arguments = parser.parse_args()

    with configure_process():
        records = Records(arguments.data, arguments.out)
        runs = [
            run for run in list_runs() if run[0].partition("-shuffled")[0] in arguments.datasets
        ]
        if not arguments.finished_only:
            run_tasks(partial(records.score_run, *run) for run in runs)
        if arguments.page:
            run_tasks([partial(update_page, records, arguments.page, arguments.datasets)])


if __name__ == "__main__":
    main()
