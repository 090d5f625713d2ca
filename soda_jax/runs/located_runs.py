"""Finds the datasets of several runs, and groups the runs by their interaction log."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from soda_jax.data.dataset import Dataset
from soda_jax.data.splits import SPLITS
from soda_jax.errors import SodaError, require
from soda_jax.io.filesystem import PathLike
from soda_jax.io.object_store import is_remote
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.training_data import check_not_refit, load_training_dataset

type Paths = PathLike | Sequence[PathLike]


class LocatedRun(NamedTuple):
    """A finished run and the dataset that it was trained on."""

    location: PathLike
    directory: RunDirectory
    data_fingerprint: str
    data_location: str
    dataset: Dataset | None
    data_error: str
    """Why `dataset` is None."""

    def get_dataset(self) -> Dataset:
        if self.dataset is None:
            raise SodaError(self.data_error)
        return self.dataset


def list_paths(paths: Paths) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def locate_runs(locations: Sequence[PathLike], split: str, data: Paths | None) -> list[LocatedRun]:
    """Check the runs, and load each dataset once: from `data`, or else from where it was.

    A dataset that is not found is no error here, but one in `data` that matches no run is.
    """
    require(
        locations and all(locations),
        "A run is missing; give a directory written by `soda-jax train`.",
    )
    require(split in SPLITS, f"`split` is {split!r}; choose valid or test.")
    directories = [RunDirectory.from_location(location) for location in locations]
    manifests = [directory.read_finished_manifest() for directory in directories]
    for directory, manifest in zip(directories, manifests, strict=True):
        check_not_refit(directory, manifest)

    fingerprints = [manifest.data_fingerprint for manifest in manifests]
    sources: dict[str, tuple[str, Dataset]] = {}
    for location in dict.fromkeys(map(str, list_paths(() if data is None else data))):
        require(location, "`data` has an empty entry; remove it.")
        dataset = Dataset.load(location)
        require(
            dataset.fingerprint in fingerprints,
            f"{location} is not the data that any of the runs was trained on; "
            "correct or remove it in `data`.",
        )
        sources.setdefault(dataset.fingerprint, (location, dataset))
    errors: dict[tuple[str, str], str] = {}
    for directory, manifest in zip(directories, manifests, strict=True):
        fingerprint, location = key = manifest.data_fingerprint, manifest.data
        if fingerprint not in sources and key not in errors:
            try:
                sources[fingerprint] = location, load_training_dataset(directory)
            except SodaError as error:
                errors[key] = str(error)

    runs = []
    for run, directory, manifest in zip(locations, directories, manifests, strict=True):
        fingerprint = manifest.data_fingerprint
        location, source = sources.get(fingerprint, (manifest.data, None))
        message = "" if source else errors[fingerprint, location]
        runs.append(LocatedRun(run, directory, fingerprint, location, source, message))
    return runs


def group_by_log(runs: Sequence[LocatedRun]) -> dict[str, list[int]]:
    """Return indices into `runs` by log name, which is from the data directory of its first run.

    Without its dataset a run's log is unknown, so it is grouped by its data fingerprint.
    """
    logs: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        fingerprint = run.dataset.log_fingerprint if run.dataset else run.data_fingerprint
        logs.setdefault(fingerprint, []).append(index)
    first_runs = [runs[indices[0]] for indices in logs.values()]
    names = shorten_paths([run.data_location for run in first_runs])
    # A directory may have held different datasets at different times.
    return {
        name if names.count(name) == 1 else f"{name} ({run.data_fingerprint[:12]})": indices
        for name, run, indices in zip(names, first_runs, logs.values(), strict=True)
    }


def shorten_paths(locations: Sequence[str], reserved: Collection[str] = ()) -> list[str]:
    """Return the shortest suffix of every path that no other has, and that is not `reserved`.

    >>> shorten_paths(["/a/data", "/b/a/data", "gs://bucket/pets/", "/runs/x"], reserved=["x"])
    ['/a/data', 'b/a/data', 'pets', 'runs/x']
    """

    def list_suffixes(location: str) -> tuple[str, ...]:
        path = location if is_remote(location) else os.path.normpath(Path(location).absolute())
        parts = path.rstrip("/").split("/")
        return tuple("/".join(parts[start:]) for start in reversed(range(len(parts))))

    suffix_lists = [list_suffixes(location) for location in locations]
    counts = Counter(suffix for suffixes in set(suffix_lists) for suffix in suffixes)
    counts.update(reserved)
    return [
        next((suffix for suffix in suffixes if counts[suffix] == 1), suffixes[-1])
        for suffixes in suffix_lists
    ]
