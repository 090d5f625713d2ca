"""Load-tests `soda-jax serve` on loopback through an update, a withdrawal and a rollback.

python benchmarks/server.py RUN [REQUESTS_PER_SECOND] [SECONDS] [--baseline SOURCE BASELINE_RUN]

It works on a copy of RUN, which gets an update with one new item unless it already serves one. The
update is trained before the load, and switched to during it, so the server compiles it under load.
The load continues beyond SECONDS until the rollback has taken effect.

With --baseline, the rate is twice the highest at which the checkout SOURCE, serving BASELINE_RUN,
has a p99 under 50 ms. The client shares the server's cores.
"""

import argparse
import contextlib
import json
import math
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
from harness.http_load import LoadResult, send_requests
from harness.process import configure_timed_process
from harness.subprocesses import open_subprocess, run_command, start_command
from prometheus_client.parser import text_string_to_metric_families
lazy import numpy as np
lazy import pyarrow as pa
lazy from harness.data import list_item_ids, write_histories

import soda_jax
lazy from soda_jax.data.events import TIME
lazy from soda_jax.evaluation.held_out import HeldOutSet
lazy from soda_jax.runs.directory import RunDirectory
lazy from soda_jax.runs.training_data import load_training_dataset

MAX_USERS, MAX_P99_SECONDS, MAX_DELAY_SECONDS = 5000, 0.05, 600
BASELINE_RATE_STEP, BASELINE_SECONDS = 50, 10
SETTLING_SECONDS = 8
_UPDATE_EVENT_COUNT = 500


class Server(NamedTuple):
    port: int
    start_seconds: float


@contextlib.contextmanager
def start_server(directory: Path, run: Path, source: Path | None = None) -> Iterator[Server]:
    """`python -m` imports the package from its working directory, `source`, first."""
    start_time, arguments = time.perf_counter(), ("serve", "--run", run, "--port=0")
    with start_command(directory, *arguments, stderr=subprocess.PIPE, cwd=source) as process:
        try:
            lines = []
            for line in process.stderr:
                if match := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
                lines.append(line)
            else:
                raise RuntimeError(f"soda-jax serve exited before it listened: {''.join(lines)}")
            url = f"{match[0]}/recommend"
            httpx.post(url, json={"history": []}, trust_env=False).raise_for_status()
            yield Server(int(match[1]), time.perf_counter() - start_time)
        finally:
            process.terminate()


def compute_quantiles(result: LoadResult, *quantiles: float) -> np.ndarray:
    return np.quantile(result.latencies, quantiles, method="higher")


def find_baseline_rate(directory: Path, source: Path, run: Path, bodies: list[bytes]) -> int:
    """Raise the rate until two consecutive ones fail, so that one stall does not end the search."""
    best_rate = rate = 0
    with start_server(directory, run, source) as server:
        while rate < best_rate + 2 * BASELINE_RATE_STEP:
            rate += BASELINE_RATE_STEP
            result = send_requests(server.port, bodies, rate, lambda t: t > BASELINE_SECONDS)
            (p99,) = compute_quantiles(result, 0.99)
            print(f"Baseline at {rate} requests/s: p99 {1000 * p99:.1f} ms")
            best_rate = rate if p99 < MAX_P99_SECONDS else best_rate
    if not best_rate:
        raise RuntimeError("The baseline holds no rate; is the machine idle?")
    return best_rate


def add_update(run: Path) -> None:
    """Update `run` with one new item, which changes every shape, and some users' events of it."""
    dataset = load_training_dataset(RunDirectory.from_location(run))
    users = list(dataset.user_ids[:_UPDATE_EVENT_COUNT])
    events = {"user": users, "item": ["new"] * len(users)}
    if TIME in dataset.event_columns:
        end_time = np.datetime64(int(dataset.event_columns[TIME].max()), "us")
        events["time"] = np.full(len(users), end_time + np.timedelta64(1, "D"))
    items = pa.table({"id": ["new"], "title": ["New"]})
    vectors = None if dataset.vectors is None else np.array(dataset.vectors[:1])
    soda_jax.update(run, pa.table(events), items, vectors)


def change_run(run: Path, port: int, version: int, history: list[str]) -> list[str]:
    """Make each change, and time it until the server shows it. Return the lines of a report."""
    lines, client = [], httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    def read_metric(name: str) -> float:
        families = text_string_to_metric_families(client.get("/metrics").text)
        return next(x.value for family in families for x in family.samples if x.name == name)

    def recommend_items() -> list[str]:
        return client.post("/recommend", json={"history": history}).json()["items"]

    def report_delay(name: str, start_time: float, has_effect: Callable[[], bool]) -> None:
        while not has_effect():
            if time.perf_counter() - start_time > MAX_DELAY_SECONDS:
                raise TimeoutError(f"{name} had no effect within {MAX_DELAY_SECONDS} s.")
            time.sleep(0.25)
        lines.append(f"{name} took effect after {time.perf_counter() - start_time:.1f} s")

    def report_memory(name: str) -> None:
        time.sleep(SETTLING_SECONDS)
        lines.append(f"{name}: {read_metric('process_resident_memory_bytes') / 2**20:.0f} MB")

    def is_serving(expected_version: int) -> bool:
        return client.get("/ready").json()["version"] == expected_version

    previous_version = client.get("/ready").json()["version"]
    report_memory("Before the update")
    RunDirectory.from_location(run).update_manifest(serving_version=version)  # An update's end.
    update_time = time.perf_counter()
    time.sleep(SETTLING_SECONDS)
    item = recommend_items()[0]
    soda_jax.add_items(run, withdraw=[item])
    report_delay("A withdrawal", time.perf_counter(), lambda: item not in recommend_items())
    report_delay("The update", update_time, lambda: is_serving(version))
    report_memory("After the update")
    soda_jax.rollback(run)
    report_delay("The rollback", time.perf_counter(), lambda: is_serving(previous_version))
    report_memory("After the rollback")
    count = read_metric("soda_jax_request_compilations_total")
    return [*lines, f"{count:.0f} compilations in a request's path"]


def import_workflows() -> None:
    """Keep the imports of the process that changes the run out of the measurement."""
    assert callable(soda_jax.add_items) and callable(soda_jax.rollback)


def print_result(result: LoadResult, rate: int, expected_items: list[list[str]]) -> None:
    count, error_count = len(result.latencies), sum(map(math.isinf, result.latencies))
    median, p99, maximum = 1000 * compute_quantiles(result, 0.5, 0.99, 1)
    print(f"{rate:,} requests/s for {count / rate:.0f} s: {error_count} errors in {count:,}")
    print(f"Median {median:.1f} ms, p99 {p99:.1f} ms, maximum {maximum:.1f} ms")
    print(f"{sum(latency > MAX_P99_SECONDS for latency in result.latencies):,} took over 50 ms")
    print(f"The client used {result.cpu_seconds * rate / count:.2f} cores")
    compared_count = min(len(expected_items), rate * SETTLING_SECONDS // 2)  # Before the update.
    match_count = sum(
        json.loads(response)["items"] == expected_items[index]
        for index, response in result.responses.items()
        if index < compared_count
    )
    print(f"{match_count:,} of the first {compared_count:,} have the items of `recommend`")


def run_benchmark(arguments: argparse.Namespace, directory: Path) -> None:
    run, path = shutil.copytree(arguments.run, directory / "run"), directory / "in.jsonl"
    root = RunDirectory.from_location(run)
    dataset = load_training_dataset(root)
    histories = list_item_ids(
        dataset, HeldOutSet.from_dataset(dataset, "valid", MAX_USERS).histories
    )
    write_histories(path, histories)
    bodies, rate = path.read_bytes().splitlines(), arguments.requests_per_second
    if arguments.baseline:
        rate = 2 * find_baseline_rate(directory, *arguments.baseline, bodies)
    if not root.read_manifest().serving_version:
        add_update(run)
    version = root.read_manifest().serving_version
    soda_jax.rollback(run)
    output = run_command(directory, "recommend", "--run", run, f"--histories={path}").output
    expected_items = [json.loads(line)["items"] for line in output.splitlines()]

    with start_server(directory, run) as server:
        print(f"First response after {server.start_seconds:.1f} s with an empty cache")
    with (
        start_server(directory, run) as server,
        open_subprocess() as call_remotely,
        ThreadPoolExecutor(1) as executor,
    ):
        print(f"First response after {server.start_seconds:.1f} s with a warm cache")
        call_remotely(import_workflows)
        changes = executor.submit(
            call_remotely, change_run, run, server.port, version, histories[0]
        )

        def is_finished(seconds: float) -> bool:
            return seconds > arguments.seconds and changes.done()

        print_result(send_requests(server.port, bodies, rate, is_finished), rate, expected_items)
        print(*changes.result(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("requests_per_second", type=int, nargs="?", default=1000)
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    parser.add_argument("--baseline", nargs=2, type=lambda path: Path(path).absolute())
    with configure_timed_process() as directory:
        run_benchmark(parser.parse_args(), directory)


if __name__ == "__main__":
    main()
