"""Times this checkout beside an earlier one, from item vectors to test metrics, with empty caches.

    git worktree add /tmp/earlier 4194c67
    python benchmarks/releases.py /tmp/earlier DATA [soda default sweep] [--gin.NAME=VALUE ...]

The earlier release must have prepared DATA, so that both can read it. The two take turns on the
whole machine every 2 s, so that its drift affects both alike.
"""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness.machine import describe_machine
from harness.markdown import format_row, format_table

_TURN_SECONDS = 2
_ONE_PASS_SODA = "--gin_file=soda_tiger.gin", "--gin_file=one_pass.gin"
_GRID = "--grid=SODA_WEIGHT=1e-3,1e-2", "--grid=SODA_TAU=0.1,1", "--grid=SODA_BETA=1,10"
COMMANDS = {
    "soda": ("train", *_ONE_PASS_SODA),
    "default": ("train", "--norefit"),
    "sweep": ("sweep", *_ONE_PASS_SODA, *_GRID),
}
# Releases differ in their baselines, so those that can be skipped are.
_EVALUATE_SCRIPT = """
import inspect, json, pathlib, sys, soda_jax
soda_jax.tune_allocator()
import jax
run, cache = map(pathlib.Path, sys.argv[1:])
jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
if (run / "sweep.json").exists():
    run /= json.loads((run / "sweep.json").read_text())["best"]["runs"][0]
options = dict.fromkeys({"baselines"} & set(inspect.signature(soda_jax.evaluate).parameters), False)
print(soda_jax.evaluate(soda_jax.Recommender(run), **options)["recall@10"])
"""


def run_in_turns(checkout: Path, arguments: list[str], results: list[float]) -> Iterator[None]:
    """Yield after each turn. Append the seconds of training and of testing, then Recall@10."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as output:
        run, cache = f"{directory}/run", f"{directory}/cache"
        # A process is stopped half of the time, so this gives the default 30 s between checkpoints.
        variables = {
            "PYTHONPATH": checkout,
            "SODA_JAX_CACHE": cache,
            "SODA_JAX_CHECKPOINT_SECONDS": 60,
        }
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        for command in (
            ("-m", "soda_jax", *arguments, f"--out={run}"),
            ("-c", _EVALUATE_SCRIPT, run, cache),
        ):
            process = subprocess.Popen(
                [sys.executable, *command], cwd=checkout, env=environment, stdout=output
            )
            results.append(0.0)
            try:
                while process.returncode is None:
                    start_time = time.perf_counter()
                    process.send_signal(signal.SIGCONT)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_TURN_SECONDS)
                    process.send_signal(signal.SIGSTOP)
                    results[-1] += time.perf_counter() - start_time
                    yield
            finally:
                process.kill()
            if process.returncode:
                sys.exit(f"Error: {checkout} exited with status {process.returncode}.")
        output.seek(0)
        results.append(float(output.read().split()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=lambda path: Path(path).resolve())
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("jobs", nargs="*", choices=list(COMMANDS), default=list(COMMANDS))
    arguments, overrides = parser.parse_known_args()
    print(describe_machine(), *overrides)
    headings = "Job", "Earlier: train + test, Recall@10", "This checkout", "Ratio"
    print(format_table(headings), flush=True)
    for job in arguments.jobs:
        command = [*COMMANDS[job], f"--data={arguments.data}", *overrides]
        earlier: list[float] = []
        current: list[float] = []
        turns = itertools.zip_longest(
            run_in_turns(arguments.earlier, command, earlier),
            run_in_turns(Path(__file__).resolve().parents[1], command, current),
        )
        for _ in turns:
            pass
        cells = ("{:.0f} + {:.0f} s, {:.4f}".format(*result) for result in (earlier, current))
        print(format_row([job, *cells, f"{sum(earlier[:2]) / sum(current[:2]):.2f}"]), flush=True)


if __name__ == "__main__":
    main()
