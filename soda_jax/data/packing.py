"""Packing of variable-length sequences into fixed-length rows with little padding."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from soda_jax.data.sequences import Sequences, enumerate_groups


def plan_rows(
    lengths: Int[np.ndarray, " sequence"], slot_count: int, max_segment_count: int
) -> Int[np.ndarray, "row segment"]:
    """Return the sequence length of every segment of every row; 0 marks an unused segment.

    A row has at most `max_segment_count` sequences, whose lengths sum to at most `slot_count`.
    The algorithm is worst-fit decreasing, vectorized over the sequences of equal length.
    """
    length_counts = np.bincount(lengths)
    row_count = max(-(-int(lengths.sum()) // slot_count), -(-len(lengths) // max_segment_count))
    plan = np.zeros((row_count, max_segment_count), np.int32)
    segment_counts = np.zeros(row_count, np.int32)
    free_slot_counts = np.full(row_count, slot_count, np.int32)
    for length in np.flatnonzero(length_counts)[::-1].tolist():
        remaining_count = int(length_counts[length])
        while remaining_count:
            open_rows = np.flatnonzero(
                (free_slot_counts >= length) & (segment_counts < max_segment_count)
            )
            if not len(open_rows):
                new_row_count = -(-remaining_count // min(max_segment_count, slot_count // length))
                padding = 0, new_row_count
                plan = np.pad(plan, (padding, (0, 0)))
                segment_counts = np.pad(segment_counts, padding)
                free_slot_counts = np.pad(free_slot_counts, padding, constant_values=slot_count)
                continue
            capacities = free_slot_counts[open_rows]
            selected_rows = open_rows[capacities > capacities.max() - length][:remaining_count]
            plan[selected_rows, segment_counts[selected_rows]] = length
            segment_counts[selected_rows] += 1
            free_slot_counts[selected_rows] -= length
            remaining_count -= len(selected_rows)
    return plan[segment_counts > 0, : segment_counts.max()]


def fill_rows(
    plan: Int[np.ndarray, "row segment"],
    lengths: Int[np.ndarray, " sequence"],
    rng: np.random.Generator,
) -> Int[np.ndarray, "row segment"]:
    """Shuffle the rows of `plan` and assign every segment a random sequence of its length.

    The result holds sequence indices, with -1 for unused segments.
    """
    plan = rng.permutation(plan)
    permutation = rng.permutation(len(lengths))
    sequence_indices = np.full(plan.size, -1)
    used_segments = np.argsort(plan.ravel(), kind="stable")[plan.size - len(lengths) :]
    length_order = np.argsort(lengths[permutation].astype(plan.dtype), kind="stable")
    sequence_indices[used_segments] = permutation[length_order]
    return sequence_indices.reshape(plan.shape)


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """The layout of sequences within rows.

    Attributes:
        sources: Index into `Sequences.events` of the slot's value; 0 for padding.
        segments: Index of the slot's sequence within its row, starting at 1; 0 marks padding.
        last_slots: Index of the last slot of every segment.
    """

    sources: Int[np.ndarray, "row slot"]
    segments: Int[np.ndarray, "row slot"]
    last_slots: Int[np.ndarray, "row segment"]


def pack_sequences(
    sequences: Sequences, sequence_indices: Int[np.ndarray, "row segment"], slot_count: int
) -> PackedRows:
    """Concatenate the sequences that every row of `sequence_indices` lists; -1 is skipped."""
    lengths = np.where(sequence_indices >= 0, sequences.lengths[sequence_indices], 0)
    ends = np.cumsum(lengths, axis=1)
    flat_segments, positions = enumerate_groups(lengths.ravel())
    rows, segment_indices = np.divmod(flat_segments, sequence_indices.shape[1])
    slots = (ends - lengths).ravel()[flat_segments] + positions
    sources = np.zeros((len(sequence_indices), slot_count), np.int64)
    segments = np.zeros((len(sequence_indices), slot_count), np.int32)
    sources[rows, slots] = sequences.starts[sequence_indices.ravel()[flat_segments]] + positions
    segments[rows, slots] = segment_indices + 1
    return PackedRows(sources, segments, np.maximum(ends - 1, 0).astype(np.int32))


def iterate_row_batches(
    sequence_indices: Int[np.ndarray, "row segment"], rows_per_batch: int
) -> Iterator[Int[np.ndarray, "batch_row segment"]]:
    """Yield equal-shaped batches, distributing padding rows of -1 evenly so that none is small."""
    for batch in np.array_split(sequence_indices, -(-len(sequence_indices) // rows_per_batch)):
        yield np.pad(batch, ((0, rows_per_batch - len(batch)), (0, 0)), constant_values=-1)
