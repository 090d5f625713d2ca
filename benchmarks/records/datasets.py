"""Prepares the public datasets that the default recipe is measured on."""

import functools
import gzip
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import soda_jax
from soda_jax.data.dataset import Dataset
from soda_jax.io.locks import acquire_lock

_INSTRUMENTS_FILE = "formats/amazon2014/reviews_Musical_Instruments_5.json.gz"
_MOVIELENS_FILE = "formats/movielens/ml-latest-small.zip"


def _read_dataset(name: str, source: Path, temporary_directory: Path) -> Dataset:
    prepare = functools.partial(soda_jax.prepare, split="last_item")
    if name == "MovieLens":
        with zipfile.ZipFile(source / _MOVIELENS_FILE) as archive:
            archive.extractall(temporary_directory)
        ratings = next(temporary_directory.rglob("ratings.csv"))
        return prepare(ratings, ratings.with_name("movies.csv"))
    if name == "MovieLens-1M":
        return prepare(source / "movielens_1m" / "interactions.parquet")
    if name == "Instruments":
        return prepare(source / _INSTRUMENTS_FILE)
    if name.startswith("Instruments-shuffled-"):
        # Events with equal times stay in file order, so shuffling the lines reorders only ties.
        lines = gzip.decompress((source / _INSTRUMENTS_FILE).read_bytes()).splitlines()
        order = np.random.default_rng(int(name.rpartition("-")[2])).permutation(len(lines))
        path = temporary_directory / "shuffled.jsonl"
        path.write_bytes(b"\n".join(lines[index] for index in order))
        return prepare(path)
    log, items, vectors = (
        source / name.lower() / f"{name}.{suffix}"
        for suffix in ("inter.json", "item.json", "sentence-t5-base.npy")
    )
    return prepare(log, items if items.exists() else None, vectors if vectors.exists() else None)


def prepare_dataset(name: str, source: Path, out: Path) -> Path:
    """Return the dataset's directory in `out`, after preparing it if no worker has yet."""
    directory = out / f"{name.lower()}-data"
    with acquire_lock(directory.with_suffix(".lock")), tempfile.TemporaryDirectory() as temporary:
        if not directory.exists():
            _read_dataset(name, source, Path(temporary)).save(directory)
    return directory
