"""Semantic IDs for a catalogue without interactions, and those of a run."""

import dataclasses
import json
import string
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Int

from soda_jax.config.gin_loader import load_recipe
from soda_jax.config.recipe import Recipe
from soda_jax.config.sizing import resolve_auto_settings, resolve_tokenizer
from soda_jax.data.columns import Columns
from soda_jax.data.dataset import Dataset
from soda_jax.data.strings import Strings
from soda_jax.embeddings.content import check_text_settings, has_content, load_content_vectors
from soda_jax.errors import require
from soda_jax.io.filesystem import PathLike, write_atomically
from soda_jax.runs.changes import load_changes
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import load_items, to_list_column, to_matrix
from soda_jax.runtime.compilation import copy_to_host
from soda_jax.runtime.mesh import Mesh
from soda_jax.training.loop import open_training_loop
from soda_jax.workflows.new_items import load_all_ids
from soda_jax.workflows.tokenizer_stage import create_tokenizer_inputs, train_tokenizer
from soda_jax.workflows.vector_stage import RawEmbeddings, compute_item_tables
lazy from soda_jax.data.readers.prepare import prepare_items  # `semantic_ids` needs no DuckDB.

# Its IDs suit any decoder, whereas the last code of default.gin's needs a head that reads content.
DEFAULT_GIN_FILE = "rescored_t5.gin"


def tokenize(
    items: Any = None,
    vectors: Any = None,
    recipe: Recipe | None = None,
    columns: Columns = Columns(),
    mesh_axes: Mapping[str, int] | None = None,
) -> pa.Table:
    """Give each item of a catalogue a distinct semantic ID. The tokenizer is not saved.

    Args:
        items: The catalogue, as for `prepare`. Without it, an item's id is its row of `vectors`.
        vectors: A matrix or `.npy` file to use instead of the items' text.
        recipe: Its vector and tokenizer settings apply; by default, those of `rescored_t5.gin`.
        columns: Names of unusual columns of `items`.
        mesh_axes: Axis sizes, such as `{"fsdp": -1}`, instead of `recipe.mesh`.

    Returns:
        The columns `id` and `semantic_id`.

    Raises:
        SodaError: If the items have no content, or the recipe's IDs depend on interactions.
    """
    dataset = prepare_items(items, vectors, columns)
    recipe = _resolve_for_catalogue(recipe or load_recipe(DEFAULT_GIN_FILE), dataset)
    mesh = Mesh.create(mesh_axes or recipe.mesh)
    raw = RawEmbeddings(load_content_vectors(dataset, recipe.vectors, mesh))
    tables = compute_item_tables(dataset, recipe, raw)
    inputs = create_tokenizer_inputs(dataset, recipe, tables, mesh)
    assert inputs is not None
    with (
        tempfile.TemporaryDirectory() as directory,
        open_training_loop(RunDirectory(Path(directory)), recipe.seed, mesh) as loop,
    ):
        _, ids = train_tokenizer(recipe, inputs, mesh.shard_arrays(tables.create_catalogue()), loop)
    return _create_id_table(Strings(dataset.item_ids), copy_to_host(ids))


def _resolve_for_catalogue(recipe: Recipe, dataset: Dataset) -> Recipe:
    require(
        has_content(dataset),
        "No text distinguishes the items; give `vectors`, or name the text with `columns.text`.",
    )
    require(
        recipe.vectors.allows_content
        and recipe.generator.uses_semantic_ids
        and "collaborative" not in recipe.needs,
        "This recipe makes its IDs from interactions; train it, then tokenize with `run`.",
    )
    check_text_settings(dataset, recipe.vectors)
    recipe = dataclasses.replace(recipe, vectors=dataclasses.replace(recipe.vectors, smoothing=0))
    return resolve_tokenizer(resolve_auto_settings(recipe, dataset), dataset)


def semantic_ids(run: PathLike) -> pa.Table:
    """Return the IDs of the model that recommends for a run.

    Args:
        run: A finished run.

    Returns:
        The columns `id` and `semantic_id`. An added item has the codes that the run's tokenizer
        gives it, or the next free ID after them.

    Raises:
        SodaError: If the run has no tokenizer, or has added items and a tokenizer class that is
            not imported.
    """
    root = RunDirectory.from_location(run)
    require(
        root.read_finished_manifest().tokenizer,
        f"{run} has no tokenizer and no semantic IDs; give another run.",
    )
    directory = root.get_serving_run()
    changes = load_changes(directory)
    item_ids = load_items(directory).item_ids + changes.item_ids
    return _create_id_table(item_ids, load_all_ids(directory, changes))


def _create_id_table(item_ids: Strings, ids: Int[np.ndarray, "item level"]) -> pa.Table:
    return pa.table({"id": item_ids.arrow, "semantic_id": to_list_column(ids)})


def check_destination(path: Path) -> None:
    require(
        path.suffix.lower() in (".parquet", ".json"),
        f"{path} names no format for IDs; end it in .parquet, or in .json for LETTER's.",
    )
    require(not path.exists(), f"{path} exists already; choose another `out` or delete it.")


def write_ids(table: pa.Table, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".parquet":
            pq.write_table(table, temporary_path)
            return
        ids = to_matrix(table["semantic_id"])
        require(ids.shape[1] <= 26, "LETTER's JSON has letters for 26 levels; write Parquet.")
        letters = string.ascii_lowercase[: ids.shape[1]]
        with temporary_path.open("w") as file:
            for index, (item, codes) in enumerate(zip(Strings(table["id"]), ids, strict=True)):
                tokens = list(map("<{}_{}>".format, letters, codes.tolist(), strict=True))
                file.write(f"{',' if index else '{'}\n{json.dumps(item)}: {json.dumps(tokens)}")
            file.write("\n}\n")
