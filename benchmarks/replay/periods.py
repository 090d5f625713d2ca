"""The replayed logs, their periods, and the commands that learn from them."""

import subprocess
import sys
import time
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import NamedTuple

import duckdb
import numpy as np
from harness.tasks import load_or_compute

PERIOD_COUNT = 8


class Log(NamedTuple):
    file: str
    time_sql: str
    boundaries: np.ndarray
    """The start of each period, and the end of the last."""


LOGS = {
    "retail": Log(
        "retail/online_retail.parquet",
        "InvoiceDate",
        np.datetime64("2011-10-15") + np.timedelta64(7, "D") * np.arange(PERIOD_COUNT + 1),
    ),
    "games": Log(
        "games/interactions.parquet",
        "make_timestamp(timestamp * 1000000)",
        np.datetime64("2016-10") + np.timedelta64(3, "M") * np.arange(PERIOD_COUNT + 1),
    ),
}


def run_timed_command(*arguments: object) -> dict[str, float]:
    """Return the seconds on the clock, and those on a processor, which other jobs affect less."""
    start, start_cpu = time.perf_counter(), sum(getrusage(RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "soda_jax", *map(str, arguments)], check=True)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": sum(getrusage(RUSAGE_CHILDREN)[:2]) - start_cpu,
    }


class Replay:
    """Step `i` has learned from the events before boundary `i`."""

    def __init__(self, name: str, source: Path, out: Path):
        self.log, self.directory = LOGS[name], out / name
        self.source = source / self.log.file
        self.directory.mkdir(parents=True, exist_ok=True)

    def write_events(self, first_step: int | None, last_step: int) -> Path:
        """Write the rows between two boundaries, as a shop would export them."""
        dates = self.log.boundaries.astype("M8[D]")
        condition = f"{self.log.time_sql} < '{dates[last_step]}'"
        if first_step is not None:
            condition += f" AND {self.log.time_sql} >= '{dates[first_step]}'"
        path = self.directory / f"events-{first_step}-{last_step}.parquet"
        duckdb.read_parquet(str(self.source)).filter(condition).write_parquet(str(path))
        return path

    def train_from_nothing(self, step: int) -> tuple[Path, dict[str, float]]:
        run = self.directory / f"trained-{step}"

        def train_run() -> dict[str, float]:
            data, events = f"{run}-data", self.write_events(None, step)
            durations = (
                run_timed_command("prepare", "--interactions", events, "--out", data),
                run_timed_command("train", "--data", data, "--out", run),
            )
            return {name: sum(x[name] for x in durations) for name in durations[0]}

        return run, load_or_compute(run.with_suffix(".json"), train_run)
