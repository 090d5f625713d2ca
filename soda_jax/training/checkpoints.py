"""Orbax checkpoints of the whole training state, written asynchronously."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from soda_jax.errors import SodaError, get_first_line, wrap_no_space_errors
from soda_jax.io.manifests import FORMAT_VERSION, wrap_read_errors
from soda_jax.retrieval.mixer import MixerRecord
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.migrations import get_checkpoint_key, migrate_progress
from soda_jax.runtime.cluster import all_reduce_max, is_leader, run_on_leader
from soda_jax.runtime.mesh import format_key_path
from soda_jax.training.epoch import require_finite

_logger = logging.getLogger(__name__)

_SOFT_DELETE_WARNING_BYTES = 50 * 10**9
_SECONDS_PER_DAY = 24 * 3600


@dataclasses.dataclass
class TrainingProgress:
    """How far a run has come. With the seed, it determines every batch and random draw."""

    stage: int = 0
    """0 is pretraining."""
    epoch: int = 0
    """Completed epochs of the stage."""
    step: int = 0
    """Completed steps of the epoch, those of an alternating tokenizer epoch first."""
    loss_sums: dict[str, float] | None = None
    """Of an incomplete epoch."""
    best_score: float = -1.0
    stale_validations: int = 0
    metrics_line_count: int = 0
    best_mixers: list[MixerRecord] | None = None
    best_exclude_seen: bool | None = None

    @property
    def is_within_stage(self) -> bool:
        return bool(self.epoch or self.step)


def has_checkpoint(directory: RunDirectory) -> bool:
    path = epath.Path(directory.checkpoint_location)
    return path.exists() and bool(ocp.utils.checkpoint_steps(path))


def _flatten_arrays(tree: Any) -> dict[str, Any]:
    return {format_key_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _is_finite(arrays: dict[str, jax.Array]) -> bool:
    """Check on the hosts, since a program would be compiled for every kind of checkpoint."""
    shards = (x for array in arrays.values() for x in array.addressable_shards if not x.replica_id)
    return not all_reduce_max(not all(np.isfinite(shard.data).all() for shard in shards))[0]


class Checkpointer:
    """Keeps the latest checkpoint, and replaces it only when the next is complete."""

    def __init__(self, directory: RunDirectory):
        self._directory = directory
        self._saved_bytes = 0
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        with wrap_read_errors(directory.path, "train"):
            self._manager = ocp.CheckpointManager(directory.checkpoint_location, options=options)

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            with wrap_no_space_errors(self._directory.checkpoint_location):
                yield
        except SodaError, jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            raise SodaError(
                f"A checkpoint could not be written to {self._directory.checkpoint_location} "
                f"({get_first_line(error)[:160]}); check the permissions and the free space there, "
                "and run the same command, which resumes from the last one."
            ) from error

    def save_checkpoint(self, progress: TrainingProgress, *states: Any) -> None:
        """Return when the arrays are copied. The next save, or `close`, raises any failure."""
        arrays = {key: array for state in states for key, array in _flatten_arrays(state).items()}
        require_finite(_is_finite(arrays), "recommender" if progress.stage else "tokenizer")
        run_on_leader(self._directory.upload_changes)
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(progress)}
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays), position=ocp.args.JsonSave(record)
        )
        with self._wrap_write_errors():
            self._manager.wait_until_finished()
            latest = self._manager.latest_step()
            self._manager.save(0 if latest is None else latest + 1, args=items)
        self._report_soft_delete(sum(array.nbytes for array in arrays.values()))

    def _report_soft_delete(self, checkpoint_bytes: int) -> None:
        """Warn once, when the checkpoints that a bucket retains have become a notable cost."""
        previous_bytes, self._saved_bytes = self._saved_bytes, self._saved_bytes + checkpoint_bytes
        if (
            previous_bytes < _SOFT_DELETE_WARNING_BYTES <= self._saved_bytes
            and (mirror := self._directory.mirror)
            and is_leader()
            and (retention_seconds := mirror.get_soft_delete_seconds())
        ):
            _logger.warning(
                "This run has written %.0f GB of checkpoints to %s, and soft delete retains and "
                "bills each for %.0f days after it is replaced; disable soft delete on the bucket, "
                "or increase SODA_JAX_CHECKPOINT_SECONDS.",
                self._saved_bytes / 1e9,
                self._directory,
                retention_seconds / _SECONDS_PER_DAY,
            )

    def restore_progress(self) -> TrainingProgress | None:
        if self._manager.latest_step() is None:
            return None
        return TrainingProgress(**self._read_progress()[1])

    def restore_arrays[Tree](self, template: Tree) -> Tree:
        """Restore the arrays that `template` has, with its structure and shardings.

        A NumPy leaf is restored to the host with its stored shape.
        """
        format_version, _ = self._read_progress()
        arrays = {
            get_checkpoint_key(key, format_version): array
            for key, array in _flatten_arrays(template).items()
        }
        restore_args = ocp.checkpoint_utils.construct_restore_args(arrays) | {
            key: ocp.RestoreArgs(restore_type=np.ndarray)
            for key, array in arrays.items()
            if isinstance(array, np.ndarray)
        }
        request = ocp.args.PyTreeRestore(arrays, restore_args=restore_args, partial_restore=True)
        restored = self._restore_item("state", request)
        return jax.tree.unflatten(jax.tree.structure(template), [restored[key] for key in arrays])

    def _read_progress(self) -> tuple[int, dict[str, Any]]:
        record = migrate_progress(self._restore_item("position", ocp.args.JsonRestore()))
        return record.pop("format_version"), record

    def _restore_item(self, name: str, request: Any) -> Any:
        with wrap_read_errors(self._directory.path, "train"):
            items = ocp.args.Composite(**{name: request})
            return self._manager.restore(self._manager.latest_step(), args=items)[name]

    def close(self) -> None:
        with self._wrap_write_errors():
            self._manager.close()
