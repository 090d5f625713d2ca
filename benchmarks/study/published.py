"""Trains or resumes methods at their published size, and prints their scores."""

import argparse
from pathlib import Path

from harness.process import configure_process
lazy from harness.machine import describe_machine
lazy from harness.markdown import format_table
lazy from harness.tasks import create_recipes, train_runs

from study.plan import ABLATIONS, METHODS, PAIRS
lazy from soda_jax.runs.metrics_log import SELECTION_METRIC, read_best_validation, read_validations
lazy from soda_jax.workflows.run_store import RunStore
lazy from study.effects import format_effects
lazy from study.metrics import score_runs
lazy from study.tables import PAPER_COLUMNS, format_scores

GIN_FILES: dict[str, tuple[str, ...]] = {
    name: (METHODS[name].gin_file,) for pair in PAIRS for name in pair
}
GIN_FILES |= {name: (*GIN_FILES["SODA-T"], add_on) for name, add_on in ABLATIONS.items()}


def format_training(runs_by_method: dict[str, tuple[Path, ...]]) -> str:
    rows = []
    for method, runs in runs_by_method.items():
        best_epochs = [read_best_validation(run) for run in runs]
        columns = (
            [str(len(read_validations(run))) for run in runs],
            [str(line["epoch"]) for line in best_epochs],
            [f"{line['valid_recall@10']:.4f}" for line in best_epochs],
            [f"{line[SELECTION_METRIC]:.4f}" for line in best_epochs],
        )
        rows.append([method, *map(", ".join, columns)])
    headings = "By seed", "Epochs run", "Best epoch", "Validation Recall@10", "Validation NDCG@10"
    return format_table(headings, rows)


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), "; ".join(GIN_FILES)
    parser.add_argument("methods", nargs="*", default=PAIRS[0], help=f"Any of: {names}.")
    parser.add_argument("--seeds", type=int, default=1)
    for name in ("out", "beauty"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    arguments = parser.parse_args()
    if not set(arguments.methods) <= GIN_FILES.keys():
        parser.error(f"choose methods from {names}")

    with configure_process():
        store, runs = RunStore(arguments.out / "beauty", arguments.beauty), {}
        for method in arguments.methods:
            recipes = create_recipes(GIN_FILES[method], {}, arguments.seeds)
            runs[method] = train_runs(store, recipes, blocking=True)
        scores = {method: score_runs(store, runs[method]) for method in runs}
        print(
            f"On {describe_machine()}",
            format_training(runs),
            format_scores("Test", scores, PAPER_COLUMNS),
            format_effects(scores),
            sep="\n\n",
        )


if __name__ == "__main__":
    main()
