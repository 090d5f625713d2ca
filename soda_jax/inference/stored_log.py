"""The users' histories and the items' attributes that a run stores, loaded on first use."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import IS_TARGET, RATING, TIME, TYPE, UNKNOWN_TIME
from soda_jax.data.sequences import Sequences
from soda_jax.data.strings import Strings
from soda_jax.errors import require
from soda_jax.inference.attributes import AttributeIndex, collect_attributes, concatenate_attributes
from soda_jax.inference.history import History
from soda_jax.runs.changes import CatalogueChanges
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.event_log import load_event_log
from soda_jax.runs.manifest import RunManifest


class StoredLog:
    """Every member raises `SodaError` if the run has no log and its dataset is gone."""

    def __init__(self, directory: RunDirectory, manifest: RunManifest, changes: CatalogueChanges):
        self._directory, self._manifest, self._changes = directory, manifest, changes

    @functools.cached_property
    def dataset(self) -> Dataset:
        return load_event_log(self._directory)

    @functools.cached_property
    def attributes(self) -> AttributeIndex:
        """Of the trained items, and then the added ones."""
        trained = collect_attributes(self.dataset), len(self.dataset.item_ids)
        added = self._changes.attributes, len(self._changes.item_ids)
        return AttributeIndex(concatenate_attributes(*trained, *added))

    @functools.cached_property
    def _user_indices(self) -> dict[str, int]:
        return {user: index for index, user in enumerate(self.dataset.user_ids)}

    @functools.cached_property
    def _histories(self) -> Sequences:
        """With the columns and request times that `HistoryEncoder` gives the same events."""
        log, end_time = self.dataset.log, self._manifest.end_time
        if end_time is None or TIME not in log.columns:
            return log.hide_times()
        latest_times = log.columns[TIME][log.starts + log.lengths - 1]
        times = np.where(log.lengths > 0, np.maximum(latest_times, end_time), UNKNOWN_TIME)
        return dataclasses.replace(log, request_times=times)

    def preload(self) -> None:
        self.select_histories(self.find_users([], skip_unknown=False))
        self.attributes.preload()

    def get_training_events(self) -> Sequences:
        return self.dataset.training if self._manifest.holds_out else self.dataset.log

    def find_users(self, users: Sequence[str], skip_unknown: bool) -> Int[np.ndarray, " user"]:
        """Return each user's index; with `skip_unknown`, -1 for an unknown one."""
        indices = self._user_indices
        for user in users:
            require(
                skip_unknown or user in indices,
                f"The run's log has no user {user!r:.80}; correct the id, give the user's "
                "`history`, or set `skip_unknown` for popular items.",
            )
        return np.array([indices.get(user, -1) for user in users], np.int64)

    def select_histories(self, users: Int[np.ndarray, " user"]) -> Sequences:
        """Copy the events of `users`. The history of -1 is empty."""
        histories = self._histories[users]
        return dataclasses.replace(histories, lengths=histories.lengths * (users >= 0)).compact()

    def get_history(self, user: str, skip_unknown: bool) -> History:
        history = self.select_histories(self.find_users([user], skip_unknown))
        values = {name: column.tolist() for name, column in history.columns.items()}
        if TIME in values:
            values[TIME] = list(history.columns[TIME].astype("datetime64[us]"))
        if TYPE in values:
            names = [*self.dataset.event_types, None]
            values[TYPE] = [names[index] for index in values[TYPE]]
        if RATING in values:
            values[RATING] = [None if np.isnan(rating) else rating for rating in values[RATING]]
        return History(
            list(Strings(self.dataset.item_ids)[history.events]),
            values.get(TIME),
            event_types=values.get(TYPE),
            ratings=values.get(RATING),
            is_target=values.get(IS_TARGET),
        )
