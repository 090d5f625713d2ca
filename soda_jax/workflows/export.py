"""Writes a run's search as StableHLO with its tables, for serving with JAX alone."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array, Float, Int

from soda_jax.data.events import IS_TARGET, MISSING_VALUES, RATING, TYPE
from soda_jax.data.padded_history import PaddedHistory, sort_history
from soda_jax.errors import SodaError, get_first_line, require
from soda_jax.inference.options import Options
from soda_jax.inference.recommender import Recommender
from soda_jax.io.filesystem import PathLike, is_empty_or_missing, write_atomically
from soda_jax.io.object_store import is_remote
from soda_jax.runs.changes import load_changes
from soda_jax.runtime.mesh import format_key_path
from soda_jax.runtime.precision import get_operand_dtype
from soda_jax.workflows.exported_search import (
    MIN_SCORER_SLOTS,
    SearchSettings,
    SearchTables,
    collect_search,
    rank_items,
    search_history,
)

_FORMAT = 1
_FEEDBACK_INPUTS = {TYPE: "event_types", RATING: "ratings", IS_TARGET: "is_target"}


def export(
    run: PathLike,
    out: PathLike,
    k: int = Options.k,
    exclude_seen: bool | None = Options.exclude_seen,
) -> dict[str, Any]:
    """Write the search of the model that `Recommender(run)` serves, for JAX alone to load.

    The exported function takes any batch size and any history length. docs/exporting.md describes
    its arguments.

    Args:
        run: The run directory, local or `gs://`.
        out: A local directory that is missing or empty. It is written atomically.
        k: The number of items that the function returns for each history.
        exclude_seen: Whether the function excludes each history's items. By default, whichever
            scored better on the run's validation split.

    Returns:
        The contents of `out/export.json`.

    Raises:
        SodaError: If `out` is remote or not empty, `k` is below 1, the run is unfinished or has
            items from `add_items`, or a custom class cannot be traced with symbolic shapes.
    """
    require(not is_remote(str(out)), f"`out` is the remote path {out}; expected a local path.")
    require(
        is_empty_or_missing(Path(out)), f"{out} exists already; choose another `out` or delete it."
    )
    options = Options(k, exclude_seen)
    recommender = Recommender(run, mesh_axes={"data": 1})
    added_count = len(load_changes(recommender.directory).item_ids)
    require(
        not added_count,
        f"{run} has {added_count:,} added item(s), which are ranked outside the search and cannot "
        "be exported; give them to soda-jax update, which trains them, and export again.",
    )
    exclude_seen = bool(recommender.resolve_options(options).exclude_seen)
    settings, tables = collect_search(recommender, k, exclude_seen)
    try:
        exported, arrays = _export_search(settings, tables)
    except (jax.errors.InconclusiveDimensionOperation, TypeError) as error:
        raise SodaError(
            f"Cannot trace the search of {run} for any history length ({get_first_line(error)}); "
            f"make custom scorers read `query.history[:, :n]`, with n <= {MIN_SCORER_SLOTS}."
        ) from error
    run_manifest = recommender.directory.read_manifest()
    manifest = {
        "format": _FORMAT,
        "k": settings.k,
        "exclude_seen": exclude_seen,
        "inputs": sorted(jax.tree.unflatten(exported.in_tree, exported.in_avals)[1]),
        "event_types": run_manifest.event_types,
        "model_version": run_manifest.version,
        "precision": get_operand_dtype(tables.model.to_module().precision).name,
        "platforms": list(exported.platforms),
        "jax_version": jax.__version__,
    }
    with write_atomically(Path(out)) as directory:
        directory.mkdir()
        (directory / "search.jaxexport").write_bytes(exported.serialize())
        np.savez(directory / "tables.npz", allow_pickle=False, **arrays)
        (directory / "item_ids.json").write_text(json.dumps(list(recommender.item_ids)))
        (directory / "export.json").write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest


def _export_search(
    settings: SearchSettings, tables: SearchTables
) -> tuple[jax.export.Exported, dict[str, np.ndarray]]:
    """Return the function of `(arrays, **inputs)`, and the arrays of `tables` that it reads."""
    batch_size, slot_count = jax.export.symbolic_shape("batch, slot")
    inputs = {
        "items": jax.ShapeDtypeStruct((slot_count,), np.int32),
        "user": jax.ShapeDtypeStruct((), np.uint32),
    }
    if settings.end_time is not None:
        inputs["times"] = jax.ShapeDtypeStruct((slot_count, 2), np.int32)
        inputs["time"] = jax.ShapeDtypeStruct((2,), np.int32)
    table_mask, history_mask = _find_read_arrays(settings, tables, PaddedHistory(**inputs))  # type: ignore[arg-type]
    if not history_mask.user:
        del inputs["user"]
    if any(history_mask.columns[name] for name in _FEEDBACK_INPUTS):  # All three order a basket.
        for name, input_name in _FEEDBACK_INPUTS.items():
            inputs[input_name] = jax.ShapeDtypeStruct((slot_count,), MISSING_VALUES[name].dtype)
    arrays = {
        format_key_path(path): _to_stored_array(table)
        for (path, table), is_read in zip(
            jax.tree.leaves_with_path(tables), jax.tree.leaves(table_mask), strict=True
        )
        if is_read
    }

    def search(
        arrays: dict[str, Array], **inputs: Array
    ) -> tuple[Int[Array, "batch rank"], Float[Array, "batch rank"]]:
        def restore_table(path: Any, table: Array) -> Array:
            array = arrays.get(format_key_path(path))
            return jnp.zeros(table.shape, table.dtype) if array is None else array.view(table.dtype)

        restored = jax.tree.map_with_path(restore_table, tables)
        history = PaddedHistory(**{"user": jnp.zeros(batch_size, jnp.uint32)} | inputs)
        # Search needs a static batch size, which is 1 under `vmap`.
        return jax.vmap(functools.partial(search_history, settings, restored))(history)

    # A trace on an accelerator omits `materialize`, which the bfloat16 kernels of a CPU need.
    platforms = ("cpu", "cuda", "tpu") if jax.default_backend() == "cpu" else ("cuda", "tpu")
    batch = {
        name: jax.ShapeDtypeStruct((batch_size, *x.shape), x.dtype) for name, x in inputs.items()
    }
    return jax.export.export(jax.jit(search), platforms=platforms)(arrays, **batch), arrays


def _find_read_arrays(
    settings: SearchSettings, tables: SearchTables, history: PaddedHistory
) -> tuple[Any, Any]:
    """Return `tables` and the sorted `history`, with whether search reads it for each array."""
    arguments = (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tables),
        jax.eval_shape(lambda history: sort_history(history, settings.end_time), history),
    )
    jaxpr = rank_items.trace(settings, *arguments).jaxpr
    _, read_mask = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return jax.tree.unflatten(jax.tree.structure(arguments), read_mask)


def _to_stored_array(table: Array) -> np.ndarray:
    """NumPy's files have no bfloat16, so they hold its bits."""
    array = np.asarray(table)
    return array.view(np.uint16) if array.dtype == jnp.bfloat16 else array
