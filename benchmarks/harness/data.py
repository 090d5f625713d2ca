"""Generated logs of any size as input files, and helpers for prepared datasets."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

from soda_jax.errors import require
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.data.sequences import Sequences

_ITEMS_PER_TOPIC = 40
_MIN_EVENTS_PER_USER = 5
_TOPIC_SWITCH_PROBABILITY = 0.3


class LogSize(NamedTuple):
    user_count: int
    item_count: int
    event_count: int


class InputFiles(NamedTuple):
    """Named as the flags of `prepare` are."""

    interactions: Path
    items: Path
    vectors: Path


def write_generated_files(size: LogSize, directory: Path, vector_dim: int = 768) -> InputFiles:
    """Write a log whose users mostly stay within a topic, and vectors that cluster by topic."""
    user_count, item_count, event_count = size
    rng, topic_count = np.random.default_rng(0), item_count // _ITEMS_PER_TOPIC
    activity = rng.lognormal(0, 1.2, user_count)
    extra_counts = rng.multinomial(
        event_count - _MIN_EVENTS_PER_USER * user_count, activity / activity.sum()
    )
    users = np.repeat(np.arange(user_count), _MIN_EVENTS_PER_USER + extra_counts)
    weights = 1 / np.arange(10, topic_count + 10)
    sessions = np.cumsum(rng.random(event_count) < _TOPIC_SWITCH_PROBABILITY) + users
    topics = rng.choice(topic_count, sessions[-1] + 1, p=weights / weights.sum())[sessions]
    items = topics + topic_count * (_ITEMS_PER_TOPIC * rng.random(event_count) ** 2).astype(int)

    indices = np.arange(item_count)
    centroids = rng.standard_normal((topic_count, vector_dim), np.float32)
    vectors = rng.standard_normal((item_count, vector_dim), np.float32)
    vectors += centroids[indices % topic_count]
    files = InputFiles(directory / "log.csv", directory / "items.csv", directory / "vectors.npy")
    log = pa.table({"user": users, "item": items, "time": np.arange(event_count)})
    csv.write_csv(log, files.interactions)
    titles = [f"Item {index}" for index in indices]
    csv.write_csv(pa.table({"id": indices, "title": titles}), files.items)
    np.save(files.vectors, vectors)
    return files


def list_item_ids(dataset: Dataset, histories: Sequences) -> list[list[str]]:
    item_ids = list(dataset.item_ids)
    return [[item_ids[item] for item in history] for history in histories.to_lists()]


def write_histories(path: Path, histories: Iterable[Sequence[object]]) -> None:
    """Write the input of `recommend --histories`. Every line is also a valid request body."""
    lines = (json.dumps({"user": "", "history": history}) + "\n" for history in histories)
    path.write_text("".join(lines))


def require_leave_one_out(dataset: Dataset) -> None:
    require(
        dataset.protocol == "last_item",
        f"Withholding items requires the papers' protocol, but the data is split by "
        f"{dataset.protocol}; prepare it with --split last_item.",
    )


def format_counts(dataset: Dataset) -> str:
    return "{users:,} users, {items:,} items, {interactions:,} events".format(**dataset.counts)
