"""A run's per-item tables: `vectors.safetensors` and `items.parquet`."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from soda_jax.data.events import TIME
from soda_jax.data.sequences import Sequences
from soda_jax.data.strings import Strings, read_table, write_table
from soda_jax.embeddings.item_vectors import ItemVectors
from soda_jax.io.arrays import load_arrays, save_tables
from soda_jax.io.filesystem import write_atomically
from soda_jax.io.manifests import wrap_read_errors
from soda_jax.models.catalogue import Catalogue, Popularity
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.migrations import migrate_item_arrays

_TABLES_FILE, _ITEMS_FILE = "vectors.safetensors", "items.parquet"
_RECENT_FRACTION = 0.05


class ItemTables(NamedTuple):
    """What is computed from the dataset before any model trains."""

    vectors: ItemVectors | None
    counts: Int[np.ndarray, " item"] | None
    """Of training events."""
    by_popularity: Int[np.ndarray, " rank"] | None
    collaborative: Float[np.ndarray, "item latent"] | None = None
    recent_counts: Int[np.ndarray, " item"] | None = None
    """Of the latest training events, in a log with times."""

    def replace_counts(self, log: Sequences, item_count: int) -> ItemTables:
        """Count `log`. `by_popularity` stays, since a model's item embeddings are indexed by it."""
        tables = self._replace(counts=log.count_items(item_count).astype(np.int32))
        if TIME not in log.columns:
            return tables
        recent_counts = log.take_latest_period(_RECENT_FRACTION).count_items(item_count)
        return tables._replace(recent_counts=recent_counts.astype(np.int32))

    def create_catalogue(
        self, ids: Int[Any, "item level"] | None = None, with_content: bool = False
    ) -> Catalogue:
        """`with_content` is for a backbone that `scores_by_content`."""
        order, vectors = self.by_popularity, self.vectors
        popularity = None if order is None else Popularity.from_order(order)
        content = vectors.content if vectors and with_content else None
        tables: Any = (
            vectors and vectors.vectors,
            None,
            None,
            self.collaborative,
            popularity,
            content,
        )
        return Catalogue(*tables) if ids is None else Catalogue(*tables).replace_ids(ids)


def save_item_tables(directory: RunDirectory, tables: ItemTables) -> None:
    arrays = {name: x for name, x in tables._asdict().items() if isinstance(x, np.ndarray)}
    vector_arrays = tables.vectors.to_arrays() if tables.vectors else {}
    save_tables(directory.path / _TABLES_FILE, arrays | vector_arrays)


def load_item_tables(directory: RunDirectory) -> ItemTables:
    """Large arrays are memory-mapped."""
    with wrap_read_errors(directory.path, "train"):
        arrays = migrate_item_arrays(load_arrays(directory.path / _TABLES_FILE))
        vectors = ItemVectors.from_arrays(arrays) if "vectors" in arrays else None
    return ItemTables(vectors, *map(arrays.get, ItemTables._fields[1:]))


class RunItems(NamedTuple):
    item_ids: Strings
    titles: Strings
    semantic_ids: Int[np.ndarray, "item level"]


def to_list_column(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def to_matrix(column: pa.ChunkedArray) -> np.ndarray:
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def save_items(directory: RunDirectory, items: RunItems) -> None:
    with write_atomically(directory.path / _ITEMS_FILE) as temporary_path:
        semantic_ids = to_list_column(items.semantic_ids)
        columns = {"id": items.item_ids, "title": items.titles, "semantic_id": semantic_ids}
        write_table(temporary_path, columns)


def load_items(directory: RunDirectory) -> RunItems:
    with wrap_read_errors(directory.path, "train"):
        table = read_table(directory.path / _ITEMS_FILE)
        semantic_ids = to_matrix(table["semantic_id"])
        return RunItems(Strings(table["id"]), Strings(table["title"]), semantic_ids)


def create_run_catalogue(directory: RunDirectory, items: RunItems, tables: ItemTables) -> Catalogue:
    """Join the two files of one run, checking that they agree."""
    sizes = directory.read_manifest().sizes
    catalogue = tables.create_catalogue(items.semantic_ids, bool(sizes and sizes.content_dim))
    with wrap_read_errors(directory.path, "train"):
        for table in (catalogue.vectors, tables.by_popularity):
            if table is not None and len(table) != len(items.item_ids):
                raise ValueError(f"{_ITEMS_FILE} and {_TABLES_FILE} differ in their item counts")
    return catalogue
