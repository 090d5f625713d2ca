"""Converts between T5X checkpoints, safetensors files and runs."""

from pathlib import Path
from typing import Any

from soda_jax.errors import require
from soda_jax.io.arrays import load_arrays, save_arrays
from soda_jax.io.filesystem import is_empty_or_missing
from soda_jax.io.object_store import get_local_directory, is_remote
from soda_jax.models.published_t5 import PublishedT5
from soda_jax.runs import t5x
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.model_files import load_model


def convert_checkpoint(source: str, out: str) -> None:
    """Convert a run or a safetensors file to a T5X checkpoint, or a checkpoint to safetensors."""
    require(not is_remote(out), f"`out` is the remote path {out}; expected a local path.")
    source_path, output_path = get_local_directory(source), Path(out)
    require(
        is_empty_or_missing(output_path),
        f"{out} exists already; choose another `out` or delete it.",
    )
    if RunDirectory(source_path).has_manifest():
        t5x.write_checkpoint(_load_t5_arrays(RunDirectory(source_path)), output_path)
    elif source_path.suffix == ".safetensors":
        t5x.write_checkpoint(load_arrays(source_path), output_path)
    else:
        arrays = t5x.read_checkpoint(source_path)
        require(
            output_path.suffix == ".safetensors",
            f"A T5X checkpoint converts to safetensors; set `out` to {out}.safetensors.",
        )
        save_arrays(output_path, arrays)


def _load_t5_arrays(directory: RunDirectory) -> dict[str, Any]:
    model = load_model(directory)
    arrays = {
        name.removeprefix("backbone."): array
        for name, array in model.arrays.items()
        if name.startswith("backbone.")
    }
    require(
        type(model.to_module().backbone) is PublishedT5
        and all(name.startswith("t5.") for name in arrays),
        f"{directory} is SASRec, a one-pass model or has layers that T5X does not support; "
        "convert a run with the published architecture.",
    )
    return arrays
