"""The few shapes that search batches are padded to, since each one has to be compiled."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from soda_jax.data.packing import iterate_row_batches
from soda_jax.retrieval.prefix_trie import round_up_to_power_of_two

# A CPU is fastest while a batch fits in its cache; an accelerator needs far more to be busy.
_BEAMS_PER_CPU_BATCH, _BEAMS_PER_ACCELERATOR_BATCH = 2048, 32768
_MIN_TOKENS = 20
# Another shape repays its compilation only over this many users per batch shard.
_MIN_USERS_PER_CPU_BUCKET, _MIN_USERS_PER_ACCELERATOR_BUCKET = 1024, 2**17
SMALL_LIST_SIZE, LARGE_LIST_SIZE = 256, 4096
# On a CPU, XLA multiplies a single row by a table in a scalar loop, so 2 rows are faster than 1.
SERVING_BATCH_SIZES = 2, 8, 16


class PaddedBatch(NamedTuple):
    users: Int[np.ndarray, "row 1"]
    """Padded with -1."""
    history_slots: int
    list_slots: int


class BatchRequirements(NamedTuple):
    history_lengths: Int[np.ndarray, " user"]
    list_lengths: Int[np.ndarray, " user"]
    """The greater of each user's seen and excluded item counts."""
    width: int
    is_sampled: bool


@dataclasses.dataclass(frozen=True)
class OfflineBucketPolicy:
    """Chooses the shapes with the highest throughput for the given histories."""

    max_history: int
    tokens_per_item: int
    batch_shard_count: int

    def iterate_batches(self, requirements: BatchRequirements) -> Iterator[PaddedBatch]:
        """Alternate between the shapes, so that concurrent calls compile different ones."""
        is_cpu = jax.default_backend() == "cpu"
        min_users = _MIN_USERS_PER_CPU_BUCKET if is_cpu else _MIN_USERS_PER_ACCELERATOR_BUCKET
        history_slots = self._select_history_slots(
            requirements.history_lengths, min_users * self.batch_shard_count
        )
        shapes = np.stack([history_slots, _select_list_slots(requirements.list_lengths)], axis=1)
        beam_count = _BEAMS_PER_CPU_BATCH if is_cpu else _BEAMS_PER_ACCELERATOR_BATCH
        max_rows = max(beam_count // requirements.width, 1) * self.batch_shard_count

        def iterate_bucket(shape: tuple[int, int]) -> Iterator[PaddedBatch]:
            bucket = np.flatnonzero((shapes == shape).all(axis=1))
            row_count = min(max_rows, round_up_to_power_of_two(len(bucket)))
            for users in iterate_row_batches(bucket[:, None], row_count):
                yield PaddedBatch(users, *shape)

        buckets = map(iterate_bucket, sorted(set(map(tuple, shapes.tolist()))))
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*buckets)))

    def _select_history_slots(
        self, lengths: Int[np.ndarray, " user"], min_users: int
    ) -> Int[np.ndarray, " user"]:
        """Halve the row length for short histories, while enough of them amortize compiling."""
        slots, shorter = np.full(len(lengths), self.max_history), self.max_history // 2
        while (
            shorter * self.tokens_per_item >= _MIN_TOKENS
            and np.sum(lengths <= shorter) >= min_users
        ):
            slots[lengths <= shorter] = shorter
            shorter //= 2
        return slots


@dataclasses.dataclass(frozen=True)
class ServingBucketPolicy:
    """Uses few enough shapes to precompile. Uncommon requests run singly, in a large one."""

    max_history: int
    default_width: int

    def iterate_batches(self, requirements: BatchRequirements) -> Iterator[PaddedBatch]:
        _, list_lengths, width, is_sampled = requirements
        is_common = width <= self.default_width and not is_sampled
        batched_mask = is_common & (list_lengths <= SMALL_LIST_SIZE)
        bucket, max_rows = np.flatnonzero(batched_mask), SERVING_BATCH_SIZES[-1]
        for start in range(0, len(bucket), max_rows):
            users = bucket[start : start + max_rows, None]
            row_count = next(size for size in SERVING_BATCH_SIZES if size >= len(users))
            users = next(iterate_row_batches(users, row_count))
            yield PaddedBatch(users, self.max_history, SMALL_LIST_SIZE)
        for user in np.flatnonzero(~batched_mask):
            yield PaddedBatch(np.array([[user]]), self.max_history, LARGE_LIST_SIZE)


def _select_list_slots(lengths: Int[np.ndarray, " user"]) -> Int[np.ndarray, " user"]:
    """Round up to 256, 4,096 and so on, so that few users are padded to the longest list.

    Empty lists are padded too, so that validation and evaluation share a compiled function.
    """
    slots = np.full(len(lengths), SMALL_LIST_SIZE)
    while (lengths > slots).any():
        slots[lengths > slots] *= LARGE_LIST_SIZE // SMALL_LIST_SIZE
    return slots
