"""A run's copy of its users' events and its items' attributes, which requests and updates read."""

import dataclasses
from pathlib import Path

from soda_jax.data.dataset import Dataset
from soda_jax.errors import require
from soda_jax.io.object_store import is_remote
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.migrations import migrate_dataset
from soda_jax.runs.training_data import load_training_dataset

_LOG_DIRECTORY = "log"


def save_event_log(directory: RunDirectory, dataset: Dataset) -> None:
    """Store `dataset` without its text and vectors, of which the run has what it needs."""
    texts = [""] * len(dataset.item_ids)
    log = dataclasses.replace(migrate_dataset(dataset), texts=texts, vectors=None, codes=None)
    log.save(directory.path / _LOG_DIRECTORY)


def load_event_log(directory: RunDirectory) -> Dataset:
    """Return all events, held-out ones included, in the item indices of the model in `directory`.

    A run without a copy, such as a sweep's, reads the dataset that it was trained on.

    Raises:
        SodaError: If neither exists.
    """
    owner = directory if directory.read_manifest().version else directory.get_root()
    if (owner.path / _LOG_DIRECTORY).is_dir():
        return Dataset.load(owner.path / _LOG_DIRECTORY, verify=False)
    manifest = owner.read_manifest()
    require(
        manifest.holds_out and (is_remote(manifest.data) or Path(manifest.data).is_dir()),
        f"{owner} has no copy of its events and attributes, and its data is not at "
        f"{manifest.data}; repeat its `soda-jax train` command with the data's new location.",
    )
    return migrate_dataset(load_training_dataset(owner))
