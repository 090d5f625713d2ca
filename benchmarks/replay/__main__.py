"""Replays the last eight periods of `retail` and `games`, and prints a table for each.

PYTHONPATH=benchmarks python -m replay --data ../shared/data --out runs/replay

Run it again to resume. It pins nothing, so time it on an idle machine.
"""

import argparse
from collections.abc import Collection
from pathlib import Path

from harness.process import configure_process
lazy import numpy as np
lazy from harness.markdown import format_mean, format_table, replace_blocks

from replay.periods import LOGS, PERIOD_COUNT, Replay
lazy from replay.scores import Scores
lazy from soda_jax.evaluation.statistics import estimate_mean

_KINDS = "first", "updated", "trained"
_HEADINGS = (
    *("Next period", "Left alone", "Updated", "From nothing", "Updated minus from nothing"),
    *("New items found", "Update, s", "From nothing, s"),
)


def format_step(scores: Scores, step: int, retrained_steps: Collection[int]) -> list[str]:
    update = scores.update_run(step)
    if not update["keeps_ids"]:
        raise SystemExit(f"Update {step} changed an existing semantic ID.")
    scores.update_run(step + 1)  # First, so that scoring fills no compilation cache for it.
    results = [scores.score_model(kind, step) for kind in _KINDS[: 2 + (step in retrained_steps)]]
    ndcgs = [np.array(result["ndcg"]) for result in results]
    hits = ", ".join(f"{result['new_item_hits']:,}" for result in results[1:])
    row = [str(scores.replay.log.boundaries[step]), *(f"{x.mean():.4f}" for x in ndcgs[:2]), "", ""]
    row += [f"{hits} of {results[0]['new_item_count']:,}", f"{update['cpu_seconds']:.0f}", ""]
    if step in retrained_steps:
        mean, margin, _ = estimate_mean(ndcgs[1] - ndcgs[2])
        row[3:5] = f"{ndcgs[2].mean():.4f}", format_mean(mean, margin, signed=True)
        row[-1] = f"{scores.replay.train_from_nothing(step)[1]['cpu_seconds']:.0f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "out", "page"):
        parser.add_argument(f"--{name}", type=Path, required=name != "page")
    steps = range(1, PERIOD_COUNT)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument(
        "--retrain", nargs="*", type=int, default=steps, help="The steps to train from nothing at."
    )
    arguments = parser.parse_args()
    with configure_process():
        for name in arguments.logs:
            scores = Scores(Replay(name, arguments.data, arguments.out))
            rows = [format_step(scores, step, arguments.retrain) for step in steps]
            print(table := format_table(_HEADINGS, rows))
            if arguments.page:
                replace_blocks(arguments.page, {f"replay-{name}": table})


if __name__ == "__main__":
    main()
