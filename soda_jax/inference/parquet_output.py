"""Writes recommendations as a long Parquet table, in constant memory."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from soda_jax.errors import SodaError, require
from soda_jax.inference.results import Recommendations
from soda_jax.io.filesystem import PathLike, write_atomically
from soda_jax.io.object_store import is_remote
from soda_jax.runtime.cluster import is_leader

_ROWS_PER_GROUP = 2**17
_MARKER = {b"soda_jax": b"recommendations"}
_FIELDS = {"user": pa.string(), "item": pa.string(), "rank": pa.int32(), "score": pa.float32()}
_EXPLANATION_FIELDS = dict.fromkeys(("history", "scorers"), pa.map_(pa.string(), pa.float32()))


def check_output_path(out: PathLike) -> None:
    """Raise `SodaError` unless `out` is a new `.parquet` file or holds earlier recommendations."""
    path = Path(out)
    require(
        path.suffix == ".parquet" and not is_remote(out),
        f"`out` is {out}; give the path of a local .parquet file.",
    )
    try:
        is_replaceable = not path.exists() or (
            path.is_file() and _MARKER.items() <= (pq.read_schema(path).metadata or {}).items()
        )
    except pa.ArrowInvalid:
        is_replaceable = False
    require(
        is_replaceable, f"{out} holds something other than recommendations; choose another `out`."
    )


def write_recommendations(
    results: Iterable[tuple[str, Recommendations]],
    out: PathLike,
    times: Iterable[object] | None = None,
) -> int:
    """Write one row per recommended item, atomically: `user`, `item`, `rank` from 1, and `score`.

    Results with explanations add the map columns `history` and `scorers`. In a cluster, every
    host consumes `results`, and the leader writes.

    Args:
        results: Pairs of a user id and its recommendations, as from `Recommender.recommend_users`.
        out: A `.parquet` file. An existing one is replaced only if this function wrote it.
        times: The time of each request, or None, for a text column `time`.

    Returns:
        The number of pairs.

    Raises:
        SodaError: If `out` has another suffix or holds something else, or a user id is not text.
    """
    check_output_path(out)
    if not is_leader():
        return sum(1 for _ in results)
    results = iter(results)
    first = list(itertools.islice(results, 1))
    fields = _FIELDS | ({} if times is None else {"time": pa.string()})
    if first and first[0][1].explanations is not None:
        fields |= _EXPLANATION_FIELDS
    schema, pair_count = pa.schema(fields, _MARKER), 0
    request_times = itertools.repeat(None) if times is None else times
    entries = zip(itertools.chain(first, results), request_times, strict=times is not None)
    with write_atomically(Path(out)) as path, pq.ParquetWriter(path, schema) as writer:
        while (group := _build_row_group(entries, schema)) is not None:
            writer.write_table(group[0])
            pair_count += group[1]
    return pair_count


def _build_row_group(
    entries: Iterator[tuple[tuple[str, Recommendations], object]], schema: pa.Schema
) -> tuple[pa.Table, int] | None:
    """Return the next rows and the number of entries that they took, or None after the last."""
    columns: dict[str, list[Any]] = {name: [] for name in schema.names}
    entry_count = 0
    for (user, result), time in entries:
        row_count, entry_count = len(result.items), entry_count + 1
        columns["user"] += [str(user)] * row_count
        columns["item"] += result.items
        columns["rank"] += range(1, row_count + 1)
        columns["score"] += result.scores
        if "time" in columns:
            columns["time"] += [None if time is None else str(time)] * row_count
        for name in _EXPLANATION_FIELDS.keys() & columns.keys():
            values = [getattr(explanation, name) for explanation in result.explanations or ()]
            columns[name] += values or [None] * row_count
        if len(columns["item"]) >= _ROWS_PER_GROUP:
            break
    try:
        return (pa.table(columns, schema), entry_count) if entry_count else None
    except UnicodeEncodeError as error:
        raise SodaError(
            f"The user id {error.object!r:.80} is not valid Unicode; correct it."
        ) from None
