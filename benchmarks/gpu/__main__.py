"""Runs the parts that are unfinished, and prints the tables of all results in OUT.

Exits with 0 if every result of those parts exists, 1 if a task failed, and 3 if one is unfinished.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu.plan import PARTS
from gpu.runner import Runner
from gpu.tables import format_tables
from gpu.task import read_attempts, read_json, read_result, write_json
from soda_jax.errors import SodaError, require
from soda_jax.io.filesystem import is_empty_or_missing
from soda_jax.io.locks import acquire_lock
from soda_jax.io.manifests import read_manifest

# With `CHECKPOINT_TIMEOUT_SECONDS`, a part stays under 9 minutes.
_DEFAULT_TIMEOUT_SECONDS = 505


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m gpu", description=__doc__)
    parser.add_argument("data", type=Path, help="Beauty as `prepare` wrote it, with vectors.")
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument(
        "--timeout_seconds",
        type=float,
        default=_DEFAULT_TIMEOUT_SECONDS,
        help="When a part's tasks receive SIGTERM. With 0, only the tables are printed.",
    )
    parser.add_argument(
        "--gin_file", action="append", default=[], help="An add-on for every recipe, to rehearse."
    )
    arguments = parser.parse_args(argv)
    if not set(arguments.parts) <= PARTS.keys():
        parser.error(f"choose parts from {', '.join(PARTS)}")
    return arguments


def _record_inputs(runner: Runner) -> None:
    """Reject an output directory whose results are for other inputs, or that holds other files."""
    fingerprint = read_manifest(runner.data / "data.json", "prepare")["fingerprint"]
    path = runner.out / "inputs.json"
    inputs = {"fingerprint": fingerprint, "add_ons": list(runner.add_ons)}
    require(
        is_empty_or_missing(runner.out) or read_json(path) == inputs,
        f"{runner.out} holds something other than results for this data and these gin files; "
        "choose another output directory.",
    )
    write_json(path, inputs)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse_arguments(argv)
    out, parts = arguments.out, [PARTS[name] for name in arguments.parts]
    runner = Runner(arguments.data, out, arguments.gin_file)
    _record_inputs(runner)
    if arguments.timeout_seconds > 0:
        with acquire_lock(out / "gpu.lock", blocking=False) as is_acquired:
            require(is_acquired, f"Another process is measuring into {out}; wait until it exits.")
            for part in parts:
                runner.run_part(part, arguments.timeout_seconds)
    print(format_tables(out))
    directories = (out / task.name for part in parts for task in part.tasks)
    unfinished = [directory for directory in directories if not read_result(directory)]
    if any(read_attempts(directory).error for directory in unfinished):
        return 1
    return 3 if unfinished else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding stops the tasks.
    try:
        sys.exit(main())
    except SodaError as error:
        sys.exit(f"Error: {error}")
