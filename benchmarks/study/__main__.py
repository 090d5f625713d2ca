"""Trains or resumes the study, and replaces its tables in a page."""

import argparse
from functools import partial
from pathlib import Path

from harness.process import configure_process
lazy from harness.data import require_leave_one_out
lazy from harness.tasks import run_tasks

from study.plan import ABLATIONS, ID_TYPES, INTERPRETATIONS, METHODS
lazy from soda_jax.data.dataset import Dataset
lazy from study.metrics import (
    evaluate_cold_start,
    evaluate_decodings,
    score_on_beauty,
    score_on_pet,
)
lazy from study.runs import Study
lazy from study.tables import update_page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("out", "beauty", "pet", "page"):
        parser.add_argument(f"--{name}", type=Path, required=name != "page")
    arguments = parser.parse_args()

    with configure_process():
        require_leave_one_out(Dataset.load(arguments.beauty))  # For the cold-start experiment.
        study = Study(arguments.out, arguments.beauty, arguments.pet)
        steps = (
            (Study.tune_method, METHODS),
            (Study.train_on_beauty, (*ABLATIONS, *METHODS, *INTERPRETATIONS)),
            (score_on_pet, METHODS),
            (score_on_beauty, (*METHODS, *ABLATIONS, *ID_TYPES)),
            (evaluate_cold_start, ["TIGER"]),
            (evaluate_decodings, ["TIGER"]),
        )
        run_tasks(partial(step, study, name) for step, names in steps for name in names)
        if arguments.page:
            update_page(study, arguments.page)


if __name__ == "__main__":
    main()
