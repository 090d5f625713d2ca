"""Writes a run's metrics to `metrics.jsonl`, TensorBoard and the log."""

import contextlib
import json
import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from soda_jax.errors import wrap_no_space_errors
from soda_jax.io.filesystem import write_atomically
from soda_jax.runs.metrics_log import HEALTH_FILE, METRICS_FILE, SELECTION_METRIC
from soda_jax.runtime.cluster import is_leader
from soda_jax.tokenization.health import LevelHealth

logger = logging.getLogger(__name__)

_HEALTH_HEADER = (
    "  Level  Effective usage  Entropy (bits)  Max items per code  Collisions  Explained variance"
)
_HEALTH_ROW = (
    "{:7}{effective_usage:17.0%}{entropy:16.2f}{max_items_per_code:20,}{collisions:12,}"
    "{explained_variance:20.1%}"
)

type MetricsCallback = Callable[[dict[str, Any]], None]


class MetricsWriter:
    def __init__(self, run: Path, line_count: int, callback: MetricsCallback | None = None):
        """Truncate the metrics to the checkpoint's `line_count`, since later epochs run again.

        Only the leader's writer does anything.
        """
        self._run, self._path = run, run / METRICS_FILE
        self._callback, self._is_enabled = callback, is_leader()
        self._epoch_counts: Counter[str] = Counter()
        if not self._is_enabled:
            return
        text = self._path.read_text() if self._path.exists() else ""
        lines = text.splitlines(keepends=True)[:line_count]
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_text("".join(lines))
        tensorboard_directory = run.resolve() / "tensorboard"
        shutil.rmtree(tensorboard_directory, ignore_errors=True)
        # On a full disk, tensorboardX's other writers hang or fail to close their file.
        events_path = tensorboard_directory / f"events.out.tfevents.{time.time():.0f}"
        with wrap_no_space_errors(run), contextlib.ExitStack() as on_failure:
            tensorboard_directory.mkdir()
            self._events = RecordWriter(str(events_path))
            on_failure.callback(self._events.close)
            self._write_event(file_version="brain.Event:2")
            for line in lines:
                self._write_scalars(json.loads(line))
            on_failure.pop_all()

    @property
    def line_count(self) -> int:
        return self._epoch_counts.total()

    def write_epoch(self, phase: str, stage: int, metrics: dict[str, float]) -> None:
        if not self._is_enabled:
            return
        line = {"phase": phase, "epoch": self._epoch_counts[phase] + 1, "stage": stage, **metrics}
        with wrap_no_space_errors(self._run):
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
            self._write_scalars(line)
        if SELECTION_METRIC in line:
            logger.info(
                "Epoch %3d: loss %.3f, validation Recall@10 %.4f, NDCG@10 %.4f, %s targets/s",
                *(line[name] for name in ("epoch", "loss", "valid_recall@10", "valid_ndcg@10")),
                f"{metrics['examples'] / metrics['seconds']:,.0f}",
            )
        if self._callback:
            self._callback(line)

    def _write_scalars(self, line: dict[str, Any]) -> None:
        self._epoch_counts[line["phase"]] += 1
        for name, value in line.items():
            if name not in ("phase", "epoch"):
                scalar = summary.scalar(f"{line['phase']}/{name.replace('@', '_at_')}", value)
                self._write_event(step=line["epoch"], summary=scalar)
        self._events.flush()

    def _write_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def write_health(self, title: str, levels: Sequence[LevelHealth]) -> None:
        if not self._is_enabled:
            return
        with write_atomically(self._run / HEALTH_FILE) as temporary_path:
            records = [level._asdict() for level in levels]
            temporary_path.write_text(json.dumps(records, indent=2) + "\n")
        rows = [title, _HEALTH_HEADER]
        for number, level in enumerate(levels, 1):
            rows.append(_HEALTH_ROW.format(number, **level._asdict()))
        logger.info("%s", "\n".join(rows), extra={"multiline": True})
        for number, level in enumerate(levels, 1):
            if level.is_collapsed:
                logger.warning(
                    "Level %d of the IDs has collapsed: its effective usage is %.0f%%, and %s "
                    "items share one code. Check the item vectors for duplicates and outliers, "
                    "or lower the tokenizer's codebook_size or levels.",
                    number,
                    100 * (level.effective_usage or 0),
                    f"{level.max_items_per_code:,}",
                )

    def close(self) -> None:
        if self._is_enabled:
            with wrap_no_space_errors(self._run):
                self._events.close()
