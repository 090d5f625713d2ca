"""Timing for a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping

import numpy as np


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def time_interleaved(
    jobs: Mapping[str, Callable[[], object]], round_count: int, warm_up: bool = True
) -> dict[str, np.ndarray]:
    """Return the seconds of every job in every round, without those of the warm-up round.

    The order reverses between rounds, so that drift affects all jobs equally.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for round_index in range(round_count + warm_up):
        for name in list(jobs)[:: -1 if round_index % 2 else 1]:
            seconds[name].append(measure_seconds(jobs[name]))
    return {name: np.array(durations[warm_up:]) for name, durations in seconds.items()}


def print_rates(title: str, rates: Mapping[str, float]) -> None:
    """Print every rate, and its ratio to the highest of those whose name starts with "peer"."""
    best_peer_rate = max(rate for name, rate in rates.items() if name.startswith("peer"))
    print(f"\n{title}")
    for name, rate in rates.items():
        print(f"  {name:<52} {rate:>9,.1f} {rate / best_peer_rate:>7.1f}x", flush=True)
