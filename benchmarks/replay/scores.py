"""Updates a copy of the first run period by period, and scores each model on the next period."""

import functools
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from harness.tasks import load_or_compute

import soda_jax
from replay.periods import Replay, run_timed_command
from soda_jax.data.dataset import Dataset
from soda_jax.data.protocols import split_dataset
from soda_jax.data.strings import Strings
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import load_items


class Scores:
    def __init__(self, replay: Replay):
        self.replay, self._run = replay, replay.directory / "updated"
        self._first_run = replay.train_from_nothing(0)[0]

    @functools.cached_property
    def _dataset(self) -> Dataset:
        return soda_jax.prepare(self.replay.source)

    def update_run(self, step: int) -> dict[str, Any]:
        """Return the duration of the update that learns the period before boundary `step`."""

        def run_update() -> dict[str, Any]:
            if not self._run.exists():
                shutil.copytree(self._first_run, self._run)
            before = soda_jax.semantic_ids(self._run)
            events = self.replay.write_events(step - 1, step)
            durations = run_timed_command("update", "--run", self._run, "--interactions", events)
            after = soda_jax.semantic_ids(self._run)
            record = RunDirectory(self._run).read_manifest().updates[step - 1]
            return record | durations | {"keeps_ids": after[: len(before)].equals(before)}

        return load_or_compute(self.replay.directory / f"update-{step}.json", run_update)

    def score_model(self, kind: str, step: int) -> dict[str, Any]:
        """Score the "first", "updated" or "trained" model on the period from boundary `step`."""

        def compute_scores() -> dict[str, Any]:
            if kind == "updated":
                return self._score_run(RunDirectory(self._run).get_version(step).path, step)
            return self._score_run(
                self.replay.train_from_nothing(step * (kind != "first"))[0], step
            )

        return load_or_compute(self.replay.directory / f"score-{kind}-{step}.json", compute_scores)

    def _score_run(self, run: Path, step: int) -> dict[str, Any]:
        times = self.replay.log.boundaries[step : step + 2].astype("M8[us]").astype(np.int64)
        dataset = split_dataset(self._dataset, "time", tuple(times.tolist()))
        held_out, item_ids = HeldOutSet.from_dataset(dataset, "valid"), Strings(dataset.item_ids)
        recommender = soda_jax.Recommender(run)
        run_indices = Strings(recommender.item_ids).find_indices(item_ids)
        histories = held_out.histories.select_events(run_indices[held_out.histories.items()] >= 0)
        histories.events[:] = run_indices[histories.events]
        ranked = recommender.rank_sequences(histories, soda_jax.Options()).items
        rankings = np.where(ranked < 0, -1, item_ids.find_indices(recommender.item_ids)[ranked])

        new_mask = load_items(RunDirectory(self._first_run)).item_ids.find_indices(item_ids) < 0
        new_targets = held_out.targets.select_events(new_mask[held_out.targets.items()])
        return {
            "ndcg": held_out.score_users(rankings)["ndcg@10"],
            "new_item_count": int(new_targets.lengths.sum()),
            "new_item_hits": int(np.sum(new_targets.contains(rankings) & (rankings >= 0))),
        }
