"""Times every command on generated catalogues of 100 thousand to 10 million items.

python benchmarks/scale.py DIRECTORY [ITEMS...]
"""

import argparse
import json
import statistics
from pathlib import Path

from harness.markdown import format_row, format_table
from harness.process import configure_timed_process
from harness.subprocesses import call_in_subprocess, run_command
lazy import numpy as np
lazy from harness.data import LogSize, write_generated_files, write_histories
lazy from harness.timing import measure_seconds

import soda_jax

ITEM_COUNTS = 100_000, 1_000_000, 10_000_000
EVENTS_PER_ITEM, EVENTS_PER_USER, VECTOR_DIM = 5, 10, 64
STEPS_PER_EPOCH, BATCH_SIZE, HISTORY_COUNT, REQUEST_COUNT = 500, 256, 5000, 500


def write_inputs(item_count: int, directory: Path) -> None:
    event_count = item_count * EVENTS_PER_ITEM
    size = LogSize(event_count // EVENTS_PER_USER, item_count, event_count)
    write_generated_files(size, directory, VECTOR_DIM)
    histories = np.random.default_rng(0).integers(item_count, size=(HISTORY_COUNT, EVENTS_PER_USER))
    write_histories(directory / "histories.jsonl", histories.tolist())


def measure_request_seconds(directory: Path) -> float:
    lines = (directory / "histories.jsonl").read_text().splitlines()[:REQUEST_COUNT]
    with configure_timed_process():
        recommend = soda_jax.Recommender(directory / "run").recommend
        return statistics.median(
            measure_seconds(recommend, [json.loads(line)["history"]]) for line in lines
        )


def measure_commands(item_count: int, directory: Path) -> dict[str, str]:
    """Run only the commands whose result is not yet stored in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    results_path, data, run = directory / "measurements.json", directory / "data", directory / "run"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    if not (directory / "histories.jsonl").exists():
        call_in_subprocess(write_inputs, item_count, directory)
    catalogue = f"--items={directory}/items.csv", f"--vectors={directory}/vectors.npy"
    # The second of two epochs includes no compilation.
    settings = "EPOCHS=2", f"Recipe.most_steps={STEPS_PER_EPOCH}", f"BATCH_SIZE={BATCH_SIZE}"
    commands = {
        "prepare": (
            f"--interactions={directory}/log.csv",
            *catalogue,
            "--split=last_item",
            f"--out={data}",
        ),
        "tokenize": (*catalogue, f"--out={directory}/ids.parquet"),
        "train": (
            f"--data={data}",
            f"--out={run}",
            "--norefit",
            *(f"--gin.{text}" for text in settings),
        ),
        "recommend": (f"--run={run}", f"--histories={directory}/histories.jsonl"),
    }
    for name, arguments in commands.items():
        if name not in results:
            _, seconds, peak_gb = run_command(directory, name, *arguments)
            results[name] = f"{seconds:,.0f} s, {peak_gb:.1f} GB"
            results_path.write_text(json.dumps(results))
    last_epoch = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    results["A step"] = f"{1000 * last_epoch['seconds'] / STEPS_PER_EPOCH:.1f} ms"
    results["A request"] = f"{1000 * call_in_subprocess(measure_request_seconds, directory):.1f} ms"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("items", type=int, nargs="*", default=ITEM_COUNTS)
    arguments = parser.parse_args()
    for index, item_count in enumerate(arguments.items):
        results = measure_commands(item_count, arguments.directory / str(item_count))
        if not index:
            print(format_table(["Items", *results]))
        print(format_row([f"{item_count:,}", *results.values()]), flush=True)


if __name__ == "__main__":
    main()
