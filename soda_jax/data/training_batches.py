"""The next-basket examples of a log, packed into batches of a fixed shape."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from soda_jax.data.batches import Batch, build_batch, build_target_batch
from soda_jax.data.epoch_plan import EpochPlan
from soda_jax.data.events import IS_TARGET, TIME, gather_column
from soda_jax.data.packing import fill_rows, pack_sequences, plan_rows
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.data.soft_targets import SoftTargets
from soda_jax.errors import require


class Examples(NamedTuple):
    """The events that training predicts, in the order of the log."""

    users: Int[np.ndarray, " example"]
    positions: Int[np.ndarray, " example"]
    """Within the user's sequence."""
    history_lengths: Int[np.ndarray, " example"]
    """The user's event count before the example's basket, which is never 0."""

    def select(self, index: np.ndarray) -> Examples:
        return Examples(*(array[index] for array in self))


def find_examples(log: Sequences) -> Examples:
    users, positions = (array.astype(np.int32) for array in enumerate_groups(log.lengths))
    examples = Examples(users, positions, positions - log.get_basket_positions())
    return examples.select((examples.history_lengths > 0) & log.get_column(IS_TARGET))


def get_prefixes(log: Sequences, examples: Examples, max_history: int) -> Sequences:
    """Return the history of every example, truncated to `max_history` events."""
    lengths = examples.history_lengths.astype(np.int64)
    return dataclasses.replace(log[examples.users], lengths=lengths).take_latest(max_history)


class _Segments(NamedTuple):
    """Histories, each with the consecutive examples that are predicted from it or its prefixes."""

    histories: Sequences
    first_examples: Int[np.ndarray, " segment"]
    example_counts: Int[np.ndarray, " segment"]


def _get_windows(log: Sequences, examples: Examples, max_history: int) -> _Segments:
    """Group up to `max_history` examples whose histories end within one window of that length.

    Windows are aligned to a user's latest example, which comes first.
    """
    users, _, history_lengths = examples
    longest_histories = history_lengths[np.cumsum(np.bincount(users))[users] - 1]
    windows = (longest_histories - history_lengths) // max_history
    is_first = (np.diff(users, prepend=-1) != 0) | (np.diff(windows, prepend=-1) != 0)
    window_starts = np.flatnonzero(is_first)
    window_sizes = np.diff(window_starts, append=len(users))
    window_indices, parts = enumerate_groups(-(-window_sizes // max_history))
    first_examples = window_starts[window_indices] + parts * max_history
    counts = np.diff(first_examples, append=len(users))
    order = np.lexsort([-first_examples, users[first_examples]])
    first_examples, counts = first_examples[order], counts[order]
    histories = get_prefixes(log, examples.select(first_examples + counts - 1), max_history)
    # A segment needs a slot for each target. Causal attention hides the events that this adds.
    histories = dataclasses.replace(histories, lengths=np.maximum(histories.lengths, counts))
    return _Segments(histories, first_examples, counts)


def _find_cheapest_plan(
    lengths: Int[np.ndarray, " history"], slot_count: int
) -> Int[np.ndarray, "row segment"]:
    """Minimize slots plus segments: decoding a segment, even an empty one, costs about one slot."""
    min_segment_count = max(1, int(slot_count / lengths.mean()))
    segment_counts = range(min_segment_count, min(min_segment_count + 4, slot_count) + 1)
    plans = (plan_rows(lengths, slot_count, segment_count) for segment_count in segment_counts)
    return min(plans, key=lambda plan: len(plan) * (slot_count + plan.shape[1]))


class TrainingBatches:
    """Every example of a log, once per epoch, in batches of a fixed shape.

    The target count varies between rows, so `batch_size` is the mean target count of a batch.
    A nonzero `max_step_count` limits an epoch to that many batches, resampled every epoch.
    `rows_per_batch` overrides `batch_size`, so that another log's compiled step can be reused.
    `examples` restricts training to those. With `soft_targets`, each epoch draws new targets.

    Attributes:
        example_count: Count of targets in the whole log.
        step_count: Count of batches per epoch.
    """

    def __init__(
        self,
        log: Sequences,
        max_history: int,
        batch_size: int,
        one_pass: bool,
        max_step_count: int = 0,
        rows_per_batch: int = 0,
        examples: Examples | None = None,
        soft_targets: SoftTargets | None = None,
    ):
        self._soft_targets = soft_targets
        self._log, self._one_pass, self._examples = log, one_pass, examples or find_examples(log)
        self.example_count = len(self._examples.users)
        require(
            self.example_count,
            "No training event follows an earlier basket of its user, so there are no examples; "
            "prepare a longer log, or another `split`.",
        )
        if one_pass:
            self._segments = _get_windows(log, self._examples, max_history)
        else:
            indices = np.arange(self.example_count)
            histories = get_prefixes(log, self._examples, max_history)
            self._segments = _Segments(histories, indices, np.ones_like(indices))
        lengths = self._segments.histories.lengths
        self._slot_count = int(lengths.max())
        self._plan = (
            plan_rows(lengths, self._slot_count, self._slot_count)
            if one_pass
            else _find_cheapest_plan(lengths, self._slot_count)
        )
        batch_fraction = min(batch_size / self.example_count, 1)
        self.rows_per_batch = rows_per_batch or max(round(len(self._plan) * batch_fraction), 1)
        self._batch_count = -(-len(self._plan) // self.rows_per_batch)
        self.step_count = min(self._batch_count, max_step_count or self._batch_count)

    def plan_epoch(self, rng: np.random.Generator, with_histories: bool = True) -> EpochPlan:
        """Shuffle the rows. Without histories, each step still has the same targets."""
        rows = fill_rows(self._plan, self._segments.histories.lengths, rng)
        counts = self.rows_per_batch, self._batch_count, self.step_count
        build_batch = self._build_batch if with_histories else self._build_target_batch
        layout: Hashable = self._one_pass, self._slot_count, with_histories
        if self._soft_targets and with_histories:
            draws = self._soft_targets.draw_items(rng)
            relabel = functools.partial(self._soft_targets.relabel_batch, draws)
            build_batch, layout = functools.partial(self._build_batch, relabel=relabel), object()
        return EpochPlan(rows, *counts, build_batch, layout)

    def _build_target_batch(self, segment_indices: Int[np.ndarray, "row segment"]) -> Batch:
        (histories, first_examples, example_counts), log = self._segments, self._log
        example_ranges = dataclasses.replace(
            histories, starts=first_examples, lengths=example_counts
        )
        target_count = self._slot_count if self._one_pass else segment_indices.shape[1]
        rows = pack_sequences(example_ranges, segment_indices, target_count)
        users, positions, _ = self._examples.select(rows.sources)
        targets = log.events[log.starts[users] + positions]
        return build_target_batch(targets, log.users[users], rows.segments > 0)

    def _build_batch(
        self,
        segment_indices: Int[np.ndarray, "row segment"],
        relabel: Callable[[Batch, Int[np.ndarray, "row target"]], Batch] | None = None,
    ) -> Batch:
        histories, first_examples, example_counts = self._segments
        rows = pack_sequences(histories, segment_indices, self._slot_count)
        # Each target is anchored at a slot of its segment, whose event is in `sources`.
        if self._one_pass:
            anchors = np.arange(self._slot_count, dtype=np.int32)
            segments = np.take_along_axis(segment_indices, rows.segments - 1, 1)
            segments, sources = np.where(rows.segments > 0, segments, -1), rows.sources
            offsets = sources - histories.starts[segments]
        else:
            anchors, segments, offsets = rows.last_slots, segment_indices, np.zeros((), int)
            sources = np.take_along_axis(rows.sources, anchors, 1)
        target_mask = (segments >= 0) & (offsets < example_counts[segments])
        examples = self._examples.select((first_examples[segments] + offsets) * target_mask)
        user_starts = self._log.starts[examples.users]
        shifts = (user_starts + examples.history_lengths - 1 - sources) * target_mask
        targets = user_starts + examples.positions
        batch = build_batch(
            histories,
            rows,
            histories.events[targets],
            (anchors + shifts).astype(np.int32),
            histories.users[segments],
            target_mask,
            gather_column(histories.columns, TIME, targets),
        )
        return relabel(batch, targets) if relabel else batch
