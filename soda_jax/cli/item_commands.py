"""The commands that read user tables. Lazy imports load only what the running command needs."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Any

from soda_jax.cli import printing
from soda_jax.cli.arguments import read_item_ids
from soda_jax.cli.logs import defer_data_records
from soda_jax.cli.startup import initialize_jax
from soda_jax.errors import require
lazy from soda_jax.config.gin_loader import resolve_recipe
lazy from soda_jax.data.columns import Columns
lazy from soda_jax.data.readers.prepare import prepare
lazy from soda_jax.runtime.cluster import run_on_leader
lazy from soda_jax.workflows import update as updating
lazy from soda_jax.workflows.add_items import add_items
lazy from soda_jax.workflows.tokenize import (
    DEFAULT_GIN_FILE,
    check_destination,
    semantic_ids,
    tokenize,
    write_ids,
)


@contextlib.contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Run the `finally` blocks that remove temporary directories before SIGTERM takes effect."""
    if threading.current_thread() is not threading.main_thread():  # It cannot handle signals.
        yield
        return
    exit_error = SystemExit(128 + signal.SIGTERM)

    def raise_exit(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise exit_error

    previous_handler = signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        # DuckDB replaces an exception that interrupts a query with its own.
        if signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL) == signal.SIG_IGN:
            signal.raise_signal(signal.SIGTERM)
            raise exit_error


def _create_columns(
    time_format: str | None = None,
    text_columns: list[str] | None = None,
    attribute_columns: list[str] | None = None,
    **column_flags: Any,
) -> Columns:
    return Columns(
        time_format=time_format,
        text=tuple(text_columns) if text_columns else None,
        attributes=None if attribute_columns is None else tuple(attribute_columns),
        **{flag.removesuffix("_column"): name for flag, name in column_flags.items()},
    )


def run_prepare(
    interactions: str,
    items: str | None,
    vectors: str | None,
    ids: str | None,
    min_count: int | None,
    split: str | None,
    split_dates: list[str] | None,
    where: str | None,
    negative_events: list[str] | None,
    min_rating: float | None,
    out: str,
    json: bool,
    **column_flags: Any,
) -> None:
    with _unwind_on_sigterm(), defer_data_records():
        dataset = prepare(
            interactions,
            items,
            vectors,
            min_count or 0,
            _create_columns(**column_flags),
            ids,
            split_dates,
            split=split,
            where=where,
            negative_events=negative_events,
            min_rating=min_rating,
        )
        dataset.save(out)
    summary = f"Prepared {printing.format_counts(dataset)} in {out}."
    print(dumps(dataset.counts) if json else summary, flush=True)


def run_tokenize(
    items: str | None,
    vectors: str | None,
    run: str | None,
    out: str,
    gin_file: list[str],
    overrides: list[str],
    **column_flags: Any,
) -> None:
    require(
        not run or not any((items, vectors, gin_file, overrides, *column_flags.values())),
        "--run exports the existing IDs of a run; remove the other input flags, "
        "or use `add-items` for new items.",
    )
    check_destination(Path(out))
    initialize_jax(multi_host=True)
    with _unwind_on_sigterm(), defer_data_records():
        if run:
            table = semantic_ids(run)
        else:
            recipe = resolve_recipe(gin_file or [DEFAULT_GIN_FILE], overrides)
            table = tokenize(items, vectors, recipe, _create_columns(**column_flags))
        run_on_leader(lambda: write_ids(table, Path(out)))
    print(f"Wrote {len(table):,} IDs of {len(table['semantic_id'][0])} codes to {out}.")


def run_add_items(
    run: str,
    items: str | None,
    vectors: str | None,
    withdraw: list[str] | None,
    restore: list[str] | None,
    json: bool,
    **column_flags: Any,
) -> None:
    initialize_jax()
    with _unwind_on_sigterm(), defer_data_records():
        withdrawn_ids, restored_ids = read_item_ids(withdraw), read_item_ids(restore)
        columns = _create_columns(**column_flags)
        counts = add_items(run, items, vectors, columns, withdrawn_ids, restored_ids)
    summary = "Added {added:,} item(s), withdrew {withdrawn:,} and restored {restored:,}."
    if counts["known"]:
        summary += " Skipped {known:,} item(s) already in the run."
    print(dumps(counts) if json else summary.format(**counts))


def run_update(
    run: str,
    interactions: str | None,
    items: str | None,
    vectors: str | None,
    where: str | None,
    negative_events: list[str] | None,
    min_rating: float | None,
    withdraw: list[str] | None,
    restore: list[str] | None,
    rollback: bool,
    json: bool,
    **column_flags: Any,
) -> None:
    if rollback:
        inputs = interactions, items, vectors, where, negative_events, min_rating, withdraw, restore
        require(
            all(value is None for value in (*inputs, *column_flags.values())),
            "--rollback takes no input; remove the flags other than --run and --json.",
        )
        version = updating.rollback(run)
        print(dumps({"version": version}) if json else f"{run} serves version {version} again.")
        return
    initialize_jax()
    with _unwind_on_sigterm(), defer_data_records():
        record = updating.update(
            run,
            interactions,
            items,
            vectors,
            _create_columns(**column_flags),
            where=where,
            negative_events=negative_events,
            min_rating=min_rating,
            withdraw=read_item_ids(withdraw),
            restore=read_item_ids(restore),
        )
    print(dumps(record) if json else _format_update(run, record))


def _format_update(run: str, record: dict[str, Any]) -> str:
    lines = [
        "Added {events:,} event(s), {users:,} user(s) and {items:,} item(s), and skipped "
        "{duplicates:,} event(s) that the run had.".format(**record)
    ]
    if score := record["score"]:
        lines.append(
            f"Before learning them, version {record['previous_version']} had Recall@10 "
            f"{score['recall@10']:.4f} and NDCG@10 {score['ndcg@10']:.4f} ± "
            f"{score['ndcg@10_margin']:.4f} on {score['targets']:,} targets, with seen items "
            f"{'excluded' if score['exclude_seen'] else 'ranked'}."
        )
    if record["drift"]:
        lines.append(f"Train a new run on all events: {'; '.join(record['drift'])}.")
    adverb = "still" if record["version"] == record["previous_version"] else "now"
    return "\n".join([*lines, f"{run} {adverb} serves version {record['version']}."])
