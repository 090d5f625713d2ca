"""Decides whether a run starts or resumes, and rejects resuming with other data or settings."""

from soda_jax.config.budget import Sizes, restore_sizes
from soda_jax.errors import require
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.manifest import RunManifest
from soda_jax.runtime.cluster import run_on_leader
from soda_jax.training.checkpoints import has_checkpoint


def _has_progress(directory: RunDirectory) -> bool:
    return directory.has_manifest() and (directory.is_finished() or has_checkpoint(directory))


def agree_on_sizes(directory: RunDirectory, sizes: Sizes) -> Sizes:
    """Return the sizes that the run has started with, or else the leader's `sizes`."""

    def read_sizes() -> Sizes:
        settings = directory.read_manifest().settings if _has_progress(directory) else {}
        return restore_sizes(sizes, settings)

    return run_on_leader(read_sizes) if sizes else sizes


def check_resumable(directory: RunDirectory, expected: RunManifest) -> bool:
    """Return whether `directory` has progress. A run without any may restart with other settings.

    Raises:
        SodaError: If it has progress, but with other data, settings or classes than `expected`.
    """
    if not _has_progress(directory):
        return False
    stored = directory.read_manifest()
    require(
        stored.data_fingerprint == expected.data_fingerprint,
        f"{directory} was trained on other data ({_describe_data_difference(stored, expected)}); "
        "give that data, or choose another `out`.",
    )
    for path, value in stored.settings.items():
        require(
            expected.settings.get(path) == value,
            f"{directory} was trained with {path} = {value}, not {expected.settings.get(path)}; "
            "resume it with its config.gin as the only gin file, or choose another `out`.",
        )
    for path, module in stored.modules.items():
        require(
            module in (None, expected.modules.get(path)),
            f"{directory} was trained with the {stored.settings[path]} of the module {module}; "
            "use that class, or choose another `out`.",
        )
    return True


def _describe_data_difference(stored: RunManifest, expected: RunManifest) -> str:
    for name, count in stored.counts.items():
        if count != expected.counts[name]:
            return f"{count:,} {name}, not {expected.counts[name]:,}"
    return "its ids, text, order, vectors or split differ"
