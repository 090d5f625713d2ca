"""Finds the dataset that a run was trained on."""

from pathlib import Path

from soda_jax.data.dataset import Dataset
from soda_jax.errors import require
from soda_jax.io.filesystem import PathLike
from soda_jax.io.object_store import is_remote
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.manifest import RunManifest


def check_not_refit(directory: RunDirectory, manifest: RunManifest) -> None:
    require(
        manifest.holds_out,
        f"{directory} is a refit, trained on the validation and test targets too, so it cannot be "
        "scored; give the run that it was refitted from.",
    )


def load_training_dataset(directory: RunDirectory, data: PathLike | None = None) -> Dataset:
    """Load the run's dataset from `data`, or from where it was during training.

    Raises:
        SodaError: If the dataset is missing or different, or the run is a refit.
    """
    manifest = directory.read_manifest()
    check_not_refit(directory, manifest)
    if data is None:
        data = manifest.data
        require(
            is_remote(data) or Path(data).is_dir(),
            f"The run's data is no longer at {data}; give its new location with `data`.",
        )
    dataset = Dataset.load(data)
    require(
        dataset.fingerprint == manifest.data_fingerprint,
        f"{data} is not the data that {directory} was trained on; give that with `data`.",
    )
    return dataset
