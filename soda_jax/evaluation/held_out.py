"""Holds out targets, searches for them and scores the rankings: the one evaluation protocol."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.errors import SodaError
from soda_jax.evaluation.metrics import compute_target_metrics
from soda_jax.retrieval.searcher import Searcher

MIN_TARGET_COUNT, MIN_USER_COUNT = 30, 10
EXCLUSIONS = False, True
"""The values of `exclude_seen`, in the order in which results list them."""


class TooFewTargetsError(SodaError):
    """A split is too small for its metrics to mean anything."""


class HeldOutSet(NamedTuple):
    """The fields of `Holdout`, with the name of the protocol."""

    histories: Sequences
    targets: Sequences
    users: Int[np.ndarray, " target"]
    protocol: str

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, split: str, max_targets: int | None = None
    ) -> HeldOutSet:
        """Take the dataset's split; with more than `max_targets`, a fixed random sample of it."""
        held_out = cls(*dataset.get_holdout(split), dataset.protocol)
        return held_out if max_targets is None else held_out.sample_targets(max_targets)

    def sample_targets(self, max_count: int) -> HeldOutSet:
        if self.target_count <= max_count:
            return self
        # Metrics are means over users, so every user's first draw precedes any user's second.
        order = np.random.default_rng(0).permutation(self.target_count)
        by_user = np.argsort(self.users[order], kind="stable")
        draw_indices = np.empty_like(order)
        draw_indices[by_user] = enumerate_groups(np.bincount(self.users))[1]
        sample = order[np.argsort(draw_indices, kind="stable")[:max_count]]
        return self.select_targets(np.sort(sample))

    @property
    def target_count(self) -> int:
        return len(self.users)

    @property
    def user_count(self) -> int:
        return len(np.unique(self.users))

    @property
    def user_indices(self) -> Int[np.ndarray, " target"]:
        """The row of each target's user in the results of `score_users`."""
        return np.unique(self.users, return_inverse=True)[1]

    def describe_targets(self) -> dict[str, Any]:
        """Return what every table of results names."""
        return {"protocol": self.protocol, "targets": self.target_count, "users": self.user_count}

    def select_targets(self, index: np.ndarray | slice) -> HeldOutSet:
        rows = self.histories[index], self.targets[index], self.users[index]
        return HeldOutSet(*rows, self.protocol)

    def check_size(self, split: str) -> None:
        """Raise `TooFewTargetsError` unless there are enough targets to report metrics."""
        if self.target_count < MIN_TARGET_COUNT or self.user_count < MIN_USER_COUNT:
            remedy = "other `split_dates`" if self.protocol == "time" else "another split"
            raise TooFewTargetsError(
                f"The {split} split by {self.protocol} has {self.target_count} target(s) of "
                f"{self.user_count} user(s), and metrics need {MIN_TARGET_COUNT} of "
                f"{MIN_USER_COUNT}; prepare a longer log, or use {remedy}."
            )

    def get_excluded_items(self, exclude_seen: bool) -> Sequences:
        return self.histories if exclude_seen else self.histories.take_latest(0)

    def rank_items(
        self, searcher: Searcher, beam: int, exclude_seen: bool, **search_options: Any
    ) -> Int[np.ndarray, "target rank"]:
        excluded_items = self.get_excluded_items(exclude_seen)
        return searcher.search(self.histories, beam, excluded_items, **search_options).items

    def rank_items_by_exclusion(
        self, searcher: Searcher, beam: int, **search_options: Any
    ) -> dict[bool, Int[np.ndarray, "target rank"]]:
        """Return `rank_items` for both values of `exclude_seen`, from one search."""
        rankings = searcher.search_with_and_without_seen(self.histories, beam, **search_options)
        return {key: ranking.items for key, ranking in zip(EXCLUSIONS, rankings, strict=True)}

    def average_within_users(
        self, values: Float[np.ndarray, " target"]
    ) -> Float[np.ndarray, " user"]:
        user_indices = self.user_indices
        return np.bincount(user_indices, values) / np.bincount(user_indices)

    def score_users(
        self, rankings: Int[np.ndarray, "target rank"]
    ) -> dict[str, Float[np.ndarray, " user"]]:
        metrics = compute_target_metrics(rankings, self.targets)
        return {name: self.average_within_users(values) for name, values in metrics.items()}

    def score_rankings(self, rankings: Int[np.ndarray, "target rank"]) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.score_users(rankings).items()}
