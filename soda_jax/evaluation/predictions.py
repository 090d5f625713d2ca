"""Gives another system the histories of the held-out targets, and matches its lists to them."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import RATING, TICKS_PER_SECOND, TIME, TYPE, UNKNOWN_TIME
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.data.strings import Strings
from soda_jax.errors import require
from soda_jax.evaluation.baselines.histories import split_rows
from soda_jax.evaluation.baselines.rankers import RANK_COUNT, Rankings
from soda_jax.evaluation.held_out import EXCLUSIONS, HeldOutSet
from soda_jax.io.filesystem import PathLike, write_atomically
from soda_jax.io.object_store import is_remote
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.training_data import load_training_dataset
lazy from soda_jax.data.readers.predictions import read_predictions
lazy from soda_jax.inference.request_times import parse_times

_EVENTS_PER_BLOCK = 2**18


def write_histories(
    run: PathLike, out: PathLike, split: str = "test", data: PathLike | None = None
) -> int:
    """Write the history of every held-out target, as input for another recommender.

    A line has the `user`, the `history` and what the run is given with it: `times`, `event_types`,
    `ratings` and the target's `time`. It never has its own target, but a user's later lines do.

    Args:
        run: The run directory, whose dataset and split are used.
        out: A local JSON Lines file, which must not exist.
        split: "valid" or "test".
        data: The dataset's directory, if it has moved since training.

    Returns:
        The count of targets, which is that of the lines.

    Raises:
        SodaError: If `out` exists, the dataset is missing, or the split has too few targets.
    """
    require(
        not is_remote(out) and not Path(out).exists(),
        f"{out} already exists or is not local; write the histories to a new local file.",
    )
    dataset = load_training_dataset(RunDirectory.from_location(run), data)
    held_out = HeldOutSet.from_dataset(dataset, split)
    held_out.check_size(split)
    with write_atomically(Path(out)) as path, path.open("w") as file:
        for rows in split_rows(held_out.histories.lengths, _EVENTS_PER_BLOCK):
            records = _iterate_records(dataset, held_out.select_targets(rows))
            file.writelines(json.dumps(record) + "\n" for record in records)
    return held_out.target_count


def _iterate_records(dataset: Dataset, held_out: HeldOutSet) -> Iterator[dict[str, Any]]:
    histories, item_ids = held_out.histories, Strings(dataset.item_ids)
    columns: dict[str, list[Any]] = {"history": list(item_ids[histories.items()])}
    if histories.request_times is not None:
        columns["times"] = _format_times(histories.get_column(TIME))
        request_times = _format_times(histories.request_times)
    if TYPE in histories.columns:
        type_names = np.array([*dataset.event_types, None], object)
        columns["event_types"] = type_names[histories.get_column(TYPE)].tolist()
    if RATING in histories.columns:
        ratings = histories.get_column(RATING)
        columns["ratings"] = pa.array(ratings, mask=np.isnan(ratings)).to_pylist()
    bounds = itertools.pairwise([0, *np.cumsum(histories.lengths).tolist()])
    for index, (start, end) in enumerate(bounds):
        user = dataset.user_ids[int(held_out.users[index])]
        record = {"user": user} | {name: values[start:end] for name, values in columns.items()}
        yield record | {"time": request_times[index]} if "times" in columns else record


def _format_times(times: Int[np.ndarray, " time"]) -> list[str]:
    """Return ISO 8601 in UTC.

    >>> _format_times(np.array([1_000_000, 1_500_000]))
    ['1970-01-01T00:00:01Z', '1970-01-01T00:00:01.500000Z']
    """
    distinct, indices = np.unique(times, return_inverse=True)
    dates = distinct.astype("datetime64[us]")
    precise, rounded = (np.datetime_as_string(dates, unit, "UTC") for unit in ("us", "s"))
    return np.where(distinct % TICKS_PER_SECOND, precise, rounded).astype(object)[indices].tolist()


class Predictions(NamedTuple):
    rankings: dict[bool, Rankings]
    """By `exclude_seen`. Unknown items and duplicates are -1, like padding."""
    counts: dict[str, int]


def load_predictions(path: PathLike, dataset: Dataset, held_out: HeldOutSet) -> Predictions:
    """Read ranked lists, and return the one for each target; a target without one is a miss."""
    table = read_predictions(Path(path))
    users = _find_indices(table["user"], dataset.user_ids)
    list_indices = _match_lists(users, _parse_list_times(table["time"], path), held_out, path)
    matched_mask = list_indices >= 0
    require(
        matched_mask.any(),
        f"{path} has no list for any of the {held_out.target_count:,} targets; check its user ids, "
        "that its times are not later than the targets', and `split`.",
    )
    items = _find_indices(pc.list_flatten(table["items"]), dataset.item_ids)
    require(
        (items >= 0).any(),
        f"{path} has no item of the catalogue; use the log's item ids, such as "
        f"{dataset.item_ids[0]!r}.",
    )
    lengths = pc.list_value_length(table["items"]).to_numpy().astype(np.int64)
    counts = {
        "missing_targets": int(np.sum(~matched_mask)),
        "missing_users": held_out.user_count - len(np.unique(held_out.users[matched_mask])),
        "unused_lists": len(table) - len(np.unique(list_indices[matched_mask])),
        "unknown_items": int(np.sum(items < 0)),
    }
    keys = enumerate_groups(lengths)[0] << 32 | items + 1
    first_entries = np.unique(keys, return_index=True)[1]
    distinct_items = np.full_like(items, -1)
    distinct_items[first_entries] = items[first_entries]
    # The index -1 selects an appended empty list.
    lengths = np.append(lengths, 0)
    lists = Sequences.from_lengths(distinct_items, lengths, np.zeros(len(lengths)))[list_indices]
    rankings = {
        exclude_seen: _rank_lists(lists, held_out.get_excluded_items(exclude_seen))
        for exclude_seen in EXCLUSIONS
    }
    return Predictions(rankings, counts)


def _find_indices(ids: pa.ChunkedArray, known_ids: Sequence[str]) -> Int[np.ndarray, " id"]:
    """Return -1 for an unknown id."""
    indices = pc.index_in(ids.cast(pa.large_string()), Strings(known_ids).arrow)
    return indices.fill_null(-1).to_numpy()


def _parse_list_times(times: pa.ChunkedArray, path: PathLike) -> Int[np.ndarray, " list"]:
    distinct = times.drop_null().unique().to_pylist()
    return np.append(parse_times(distinct, str(path)), UNKNOWN_TIME)[_find_indices(times, distinct)]


def _match_lists(
    users: Int[np.ndarray, " list"],
    times: Int[np.ndarray, " list"],
    held_out: HeldOutSet,
    path: PathLike,
) -> Int[np.ndarray, " target"]:
    """Return the index of each target's list, or -1.

    With times, that is the user's latest list that is not later than the target, since a later
    one may have been computed from it. Without, a user has one list, or one per target in order.
    """
    request_times, matches = held_out.histories.request_times, np.full(held_out.target_count, -1)
    order = np.lexsort([times, users])
    matched_users = np.intersect1d(users, held_out.users)
    bounds = (
        np.searchsorted(array, matched_users, side).tolist()  # type: ignore[call-overload]
        for array in (users[order], held_out.users)
        for side in ("left", "right")
    )
    for list_start, list_end, start, end in zip(*bounds, strict=True):
        lists = order[list_start:list_end]
        if request_times is not None and times[lists[0]] != UNKNOWN_TIME:
            is_unambiguous = np.diff(times[lists]).all()
            earlier_counts = np.searchsorted(times[lists], request_times[start:end], "right")
            lists = np.append(-1, lists)[earlier_counts]
        else:
            is_unambiguous = len(lists) in (1, end - start)
        require(
            is_unambiguous,
            f"{path} has {list_end - list_start} lists for a user with {end - start} target(s), "
            f"starting at list {order[list_start] + 1}; give each user one list, or give each "
            "list the distinct `time` that `write_histories` wrote for it.",
        )
        matches[start:end] = lists
    return matches


def _rank_lists(lists: Sequences, excluded_items: Sequences) -> Rankings:
    """Remove the excluded items from each list, and truncate or pad it to `RANK_COUNT`."""
    rankings = np.full((len(lists), RANK_COUNT), -1, np.int32)
    for rows in split_rows(lists.lengths + excluded_items.lengths, _EVENTS_PER_BLOCK):
        list_keys, excluded_keys = (
            (targets << 32) + items
            for targets, items in (
                lists[rows].flatten_events(),
                excluded_items[rows].flatten_events(),
            )
        )
        eligible = lists[rows].select_events(~np.isin(list_keys, excluded_keys))
        targets, ranks = enumerate_groups(eligible.lengths)
        top_mask = ranks < RANK_COUNT
        rankings[rows][targets[top_mask], ranks[top_mask]] = eligible.events[top_mask]
    return rankings
