"""The prepared dataset, its fingerprints and its directory format."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt32

from soda_jax.data.columns import ReadingOptions
from soda_jax.data.events import IS_TARGET, MISSING_VALUES, TIME, EventColumns
from soda_jax.data.fingerprints import compute_fingerprint, compute_log_fingerprint
from soda_jax.data.sequences import Sequences, hash_users
from soda_jax.data.splits import (
    Holdout,
    SplitOffsets,
    get_events_before,
    get_holdout,
    split_by_last_item,
)
from soda_jax.data.strings import Strings, read_table, write_table
from soda_jax.errors import DataConflictError
from soda_jax.io.filesystem import PathLike, is_empty_or_missing, write_atomically
from soda_jax.io.manifests import read_manifest, wrap_read_errors, write_manifest
from soda_jax.io.object_store import Mirror, get_local_directory, is_remote
lazy from soda_jax.data.training_batches import find_examples

_MANIFEST_FILE = "data.json"
_ITEMS_FILE = "items.parquet"
_USERS_FILE = "users.parquet"
_ATTRIBUTES_FILE = "attributes.parquet"
_EVENT_COLUMN_FILE = "event_{}.npy"
_ARRAY_FILES = {
    "events": "events.npy",
    "vectors": "vectors.npy",
    "codes": "codes.npy",
    "split_offsets": "cuts.npy",
}


@dataclasses.dataclass(frozen=True)
class Dataset:
    """An item catalogue and an interaction log, as `prepare` returns them.

    Attributes:
        item_ids: External item ids. An item's position in this list is its index.
        titles: Title per item; "" if it has none.
        texts: Text encoder input per item; "" if it has none.
        user_ids: External user ids.
        lengths: Event count per user.
        events: Item indices, grouped by user in the order of `user_ids`, oldest first.
        vectors: User-supplied item vectors.
        codes: Imported semantic IDs.
        split_offsets: Every user's event count before the validation split and before the test
            split. None selects the papers' protocol, "last_item".
        holds_out: False only in a refit, which also trains on the validation and test targets.
            It is neither stored nor part of a fingerprint.
        categories: Cleaned category field per item; "" if it has none. None if the dataset does
            not record categories. It is not part of a fingerprint.
        event_columns: The `time`, `type`, `rating` and `is_target` of every event, where the log
            has them; see `soda_jax.data.events`.
        event_types: The names that the `type` column indexes.
        attributes: Further columns of the catalogue, as one string per item. They are not part of
            a fingerprint.
        splits_users: Whether `split_offsets` holds out whole users instead of periods.
        reading: The options that `prepare` was given. They are not part of a fingerprint.
    """

    item_ids: Sequence[str]
    titles: Sequence[str]
    texts: Sequence[str]
    user_ids: Sequence[str]
    lengths: Int[np.ndarray, " user"]
    events: Int[np.ndarray, " event"]
    vectors: Float[np.ndarray, "item dim"] | None = None
    codes: Int[np.ndarray, "item level"] | None = None
    split_offsets: SplitOffsets | None = None
    holds_out: bool = True
    categories: Sequence[str] | None = None
    event_columns: EventColumns = dataclasses.field(default_factory=dict)
    event_types: Sequence[str] = ()
    attributes: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    splits_users: bool = False
    reading: ReadingOptions | None = None

    @property
    def protocol(self) -> str:
        """How the log is split: by "time", by "last_item" or by "user".

        Periods without times have the protocol "first_event": their baskets are unknown, so only
        a user's first event in each is a target.
        """
        if self.split_offsets is None:
            return "last_item"
        if self.splits_users:
            return "user"
        return "time" if TIME in self.event_columns else "first_event"

    @cached_property
    def user_hashes(self) -> UInt32[np.ndarray, " user"]:
        return hash_users(self.user_ids)

    @property
    def model_columns(self) -> EventColumns:
        """The papers' protocol knows only a sequence of items, so it hides the other columns."""
        names = (IS_TARGET,) if self.split_offsets is None else MISSING_VALUES
        return {name: self.event_columns[name] for name in names if name in self.event_columns}

    @cached_property
    def log(self) -> Sequences:
        """Every user's complete sequence, including held-out events."""
        return Sequences.from_lengths(
            self.events, self.lengths, self.user_hashes, self.model_columns
        )

    @cached_property
    def resolved_offsets(self) -> SplitOffsets:
        return split_by_last_item(self.log) if self.split_offsets is None else self.split_offsets

    @cached_property
    def training(self) -> Sequences:
        """The training split: the only events that a model or its tables may be fitted on."""
        if not self.holds_out:
            return self.log
        return get_events_before(self.log, self.resolved_offsets, "valid")

    def get_known_events(self, split: str) -> Sequences:
        """Return the events that counts may use when `split` is scored.

        A deployed system recounts far more often than it trains. So under a split by time, the
        validation period is known in the test period.
        """
        if self.protocol != "time" or split == "valid":
            return self.training
        return get_events_before(self.log, self.resolved_offsets, split)

    def get_holdout(self, split: str) -> Holdout:
        """Return the histories and targets of an evaluation split.

        Args:
            split: "valid" or "test".

        Returns:
            Every basket in `split` that follows an earlier event of its user; there may be none.

        Raises:
            SodaError: If `split` is unknown.
        """
        return get_holdout(self.log, self.resolved_offsets, split, self.protocol == "first_event")

    @property
    def counts(self) -> dict[str, int]:
        """The counts of `users`, `items` and `interactions`."""
        return {
            "users": len(self.user_ids),
            "items": len(self.item_ids),
            "interactions": len(self.events),
        }

    @cached_property
    def example_count(self) -> int:
        """The count of events in the training split that a model learns to predict."""
        return len(find_examples(self.training).users)

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 digest of all that a run can depend on."""
        return compute_fingerprint(self)

    @cached_property
    def log_fingerprint(self) -> str:
        """SHA-256 digest of `user_ids` in order, every user's sequence of item ids, and the split.

        Datasets with equal digests have the same held-out users and targets, in the same order.
        The catalogue's order, items without events, text, vectors and imported IDs do not affect
        it. Two protocols are equal if they have the same offsets and baskets.
        """
        return compute_log_fingerprint(self)

    def save(self, location: PathLike) -> None:
        """Write the dataset to a directory.

        A different dataset is never overwritten, because runs are evaluated on the data that they
        were trained on. If the directory has the same fingerprint, what that omits is updated.

        Args:
            location: Output directory, local or `gs://`.

        Raises:
            SodaError: If `location` is not empty and does not hold this dataset.
        """
        directory = get_local_directory(location)
        stored = Dataset.load(directory) if (directory / _MANIFEST_FILE).is_file() else None
        if stored is None or stored.fingerprint != self.fingerprint:
            if not is_empty_or_missing(directory):
                raise DataConflictError(
                    f"{location} already holds other files or a different dataset, which runs may "
                    "need; choose another `out`.",
                )
            with write_atomically(directory) as temporary_directory:
                self._write_files(temporary_directory)
        elif self._adds_details_to(stored):
            self._write_details(directory)
        if is_remote(location):
            Mirror(str(location)).push()

    def _adds_details_to(self, stored: Dataset) -> bool:
        """Return whether a field outside the fingerprint differs from the stored one."""
        return (
            (self.categories is not None and Strings(self.categories) != stored.categories)
            or {name: Strings(x) for name, x in self.attributes.items()} != stored.attributes
            or (self.reading is not None and self._get_reading() != stored._get_reading())
            or list(self.event_types) != list(stored.event_types)
            or self.event_columns.keys() != stored.event_columns.keys()
            or not all(
                np.array_equal(column, stored.event_columns[name], equal_nan=True)
                for name, column in self.event_columns.items()
            )
        )

    def _get_reading(self) -> dict[str, Any] | None:
        return self.reading.to_json() if self.reading else None

    def _write_details(self, directory: Path) -> None:
        """Write the files that hold fields outside the fingerprint, and then the manifest."""
        columns = {"id": self.item_ids, "title": self.titles, "text": self.texts}
        if self.categories is not None:
            columns["category"] = self.categories
        with write_atomically(directory / _ITEMS_FILE) as path:
            write_table(path, columns)
        if self.attributes:
            with write_atomically(directory / _ATTRIBUTES_FILE) as path:
                write_table(path, self.attributes)
        for name, column in self.event_columns.items():
            with write_atomically(directory / _EVENT_COLUMN_FILE.format(name)) as path:
                np.save(path, column)
        manifest = {
            "fingerprint": self.fingerprint,
            "split": self.protocol,
            "event_columns": sorted(self.event_columns),
            "event_types": list(self.event_types),
            "attributes": list(self.attributes),
            "reading": self._get_reading(),
        }
        write_manifest(directory / _MANIFEST_FILE, self.counts | manifest)

    def _write_files(self, directory: Path) -> None:
        directory.mkdir()
        write_table(directory / _USERS_FILE, {"id": self.user_ids, "events": self.lengths})
        for name, file_name in _ARRAY_FILES.items():
            if (array := getattr(self, name)) is not None:
                np.save(directory / file_name, array)
        self._write_details(directory)

    @classmethod
    def load(cls, location: PathLike, verify: bool = True) -> Dataset:
        """Load a dataset, memory-mapping its arrays.

        Args:
            location: Directory written by `save`, local or `gs://`.
            verify: Whether to recompute the fingerprint, which reads every array in full.

        Returns:
            The stored dataset.

        Raises:
            SodaError: If the directory is not a dataset, is corrupt or has a newer format.
        """
        directory = get_local_directory(location)
        manifest = read_manifest(directory / _MANIFEST_FILE, "prepare")
        with wrap_read_errors(directory, "prepare"):
            items, users = read_table(directory / _ITEMS_FILE), read_table(directory / _USERS_FILE)
            arrays = {
                name: np.load(path, mmap_mode="r")
                for name, file_name in _ARRAY_FILES.items()
                if (path := directory / file_name).exists() or name == "events"
            }
            arrays["events"] = np.asarray(arrays["events"])  # Indexing a memmap is slower.
            attribute_names = manifest.get("attributes", ())
            attributes = read_table(directory / _ATTRIBUTES_FILE) if attribute_names else {}
            dataset = cls(
                item_ids=Strings(items["id"]),
                titles=Strings(items["title"]),
                texts=Strings(items["text"]),
                user_ids=Strings(users["id"]),
                lengths=users["events"].to_numpy(),
                categories=Strings(items["category"]) if "category" in items.column_names else None,
                event_columns={
                    name: np.asarray(np.load(directory / _EVENT_COLUMN_FILE.format(name), "r"))
                    for name in MISSING_VALUES
                    if name in manifest.get("event_columns", ())
                },
                event_types=manifest.get("event_types", ()),
                attributes={name: Strings(attributes[name]) for name in attribute_names},
                splits_users=manifest.get("split") == "user",
                reading=ReadingOptions.from_json(x) if (x := manifest.get("reading")) else None,
                **arrays,
            )
            if not verify:
                vars(dataset)["fingerprint"] = manifest["fingerprint"]
            if dataset.fingerprint != manifest["fingerprint"]:
                raise ValueError("its files do not match its fingerprint")
        return dataset
