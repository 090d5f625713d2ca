"""Runs epochs so that they can be saved, stopped and resumed between any two compiled calls."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from soda_jax.config.schedule import Phase, Pretraining
from soda_jax.data.epoch_plan import EpochPlan
from soda_jax.errors import Terminated
from soda_jax.layers.weights import Weights
from soda_jax.runs.directory import RunDirectory
from soda_jax.runtime.cluster import broadcast_from_leader
from soda_jax.runtime.compilation import compile_in_background, copy_to_host
from soda_jax.runtime.mesh import Mesh
from soda_jax.tokenization.tokenizer import Tokenizer
from soda_jax.training.checkpoint_policy import CheckpointPolicy, catch_sigterm
from soda_jax.training.checkpoints import Checkpointer, TrainingProgress
from soda_jax.training.epoch import (
    CallSizer,
    EpochJob,
    Step,
    StepInputs,
    build_local_batches,
    compute_epoch_metrics,
    jit_loop,
    require_finite,
    run_job,
)
from soda_jax.training.metrics_writer import MetricsCallback, MetricsWriter
from soda_jax.training.steps import Objective, TrainState, create_train_state, run_tokenizer_step
from soda_jax.training.trials import get_current_trial

logger = logging.getLogger(__name__)


class EpochSpec(NamedTuple):
    """One epoch of one model."""

    step: Step
    inputs: StepInputs
    tokenizer: Weights[Tokenizer] | None
    plan: EpochPlan


@dataclasses.dataclass
class TrainingLoop:
    seed: int
    mesh: Mesh
    metrics_writer: MetricsWriter
    checkpointer: Checkpointer
    progress: TrainingProgress
    policy: CheckpointPolicy
    earlier_ids: list[Int[Array, "item level"]] = dataclasses.field(default_factory=list)
    """Of `Pretraining.earlier_id_epochs` so far. Every later checkpoint includes them."""
    _sizers: dict[Step, CallSizer] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(CallSizer)
    )
    _compilations: dict[tuple[int, Step], futures.Future[Any]] = dataclasses.field(
        default_factory=dict
    )

    def create_epoch_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.progress.stage, self.progress.epoch])

    def create_epoch_key(self) -> PRNGKeyArray:
        return jax.random.key(self.create_epoch_rng().integers(2**31))

    def start_phase[Module: nnx.Module](
        self, weights: Weights[Module], phase: Phase, step_count: int
    ) -> tuple[TrainState[Module], Objective]:
        """Start a phase without dropout or microbatches."""
        objective = Objective.from_phase(phase, step_count, 0.0, 1, self.seed, self.progress.stage)
        return self.mesh.shard_arrays(create_train_state(weights, objective.optimizer)), objective

    def restore_if_resuming[Tree](self, state: Tree) -> Tree:
        return self.checkpointer.restore_arrays(state) if self.progress.is_within_stage else state

    def restore_earlier_ids(self, config: Pretraining) -> None:
        completed_epochs = config.epochs if self.progress.stage else self.progress.epoch
        count = sum(epoch <= completed_epochs for epoch in config.earlier_id_epochs)
        if count:
            arrays = self.checkpointer.restore_arrays({"earlier_ids": [np.zeros(0)] * count})
            self.earlier_ids = self.mesh.shard_arrays(arrays["earlier_ids"])  # type: ignore[arg-type]

    def prepare_losses(self, objective: Objective, codebooks: Any) -> Objective:
        key = self.create_epoch_key()
        losses = tuple(term.prepare_epoch(codebooks, key) for term in objective.losses)
        return objective.replace(losses=broadcast_from_leader(losses))

    def _create_job(self, spec: EpochSpec, state: TrainState[Any], codebooks: Any) -> EpochJob:
        inputs = spec.inputs._replace(
            objective=self.prepare_losses(spec.inputs.objective, codebooks)
        )
        sizer = self._sizers[spec.step]
        return EpochJob(spec.step, state, inputs, spec.plan, self.mesh, self.policy, sizer)

    @property
    def can_compile_ahead(self) -> bool:
        """A trial's programs depend on its stack, and hosts have to compile in the same order."""
        return jax.process_count() == 1 and not get_current_trial()

    def compile_ahead(self, stage: int, spec: EpochSpec, state: TrainState[Any]) -> None:
        job = self._create_job(spec, state, get_codebooks(spec.tokenizer))
        arguments = state, self.mesh.shard_arrays(job.inputs), np.int32(0)
        self._compilations[stage, spec.step] = compile_in_background(
            jit_loop(self.mesh), [spec.step], *arguments, build_local_batches(job, self.mesh, 0)
        )

    def run_epoch[Module: nnx.Module](
        self,
        spec: EpochSpec,
        state: TrainState[Module],
        get_checkpoint_state: Callable[[TrainState[Module]], Any] = lambda state: state,
        advance_progress_bar: Callable[[int], None] = lambda step_count: None,
    ) -> tuple[TrainState[Module], dict[str, float]]:
        """Run the remaining steps of an epoch, with any checkpoints that are due within it."""
        progress, step_count, trial = self.progress, spec.plan.step_count, get_current_trial()
        model_name = "tokenizer" if spec.step is run_tokenizer_step else "recommender"
        # A resumed epoch has to prepare its losses from the codebooks that it started with.
        opening = {"opening_codebooks": get_codebooks(spec.tokenizer)}
        sums: collections.Counter[str] = collections.Counter()
        if progress.step % step_count:
            sums.update(progress.loss_sums)
            if jax.tree.leaves(opening):
                opening = self.checkpointer.restore_arrays(opening)
        job = self._create_job(spec, state, opening["opening_codebooks"])
        job = job._replace(advance_progress_bar=advance_progress_bar)
        if compilation := self._compilations.pop((progress.stage, spec.step), None):
            futures.wait([compilation])  # The call repeats any error.
        while True:
            job = job._replace(state=state, first_step=progress.step % step_count)
            position = progress.stage, progress.epoch, progress.step
            result = trial.run_job(job, position) if trial else run_job(job)
            state, progress.step = result.state, progress.step + result.step_count
            sums.update(jax.tree.map(float, result.sums))
            require_finite(math.isfinite(sums["loss"]), model_name)
            if progress.step % step_count == 0:
                return state, compute_epoch_metrics(dict(sums))
            states = get_checkpoint_state(state), self.mesh.shard_arrays(opening)
            self._save_checkpoint(dict(sums), *states)

    def advance_epoch(self) -> None:
        self.progress.epoch += 1
        self.progress.step = 0

    def save_if_due(self, state: Any, is_last_epoch: bool) -> None:
        if self.policy.should_save(force=is_last_epoch):
            self._save_checkpoint(None, state)

    def _save_checkpoint(self, loss_sums: dict[str, float] | None, *states: Any) -> None:
        self.progress.metrics_line_count = self.metrics_writer.line_count
        self.progress.loss_sums = loss_sums
        self.checkpointer.save_checkpoint(self.progress, *states, {"earlier_ids": self.earlier_ids})
        self.policy.reset_timer()
        if self.policy.should_stop:
            raise Terminated


def get_codebooks(tokenizer: Weights[Tokenizer] | None) -> np.ndarray | None:
    """Return a copy on the host, since a view would prevent donation."""
    return jax.tree.map(np.copy, copy_to_host(tokenizer and tokenizer.arrays.get("codebooks")))


@contextlib.contextmanager
def open_training_loop(
    directory: RunDirectory, seed: int, mesh: Mesh, callback: MetricsCallback | None = None
) -> Iterator[TrainingLoop]:
    """Continue from the directory's checkpoint, if it has one."""
    trial = get_current_trial()
    with catch_sigterm() as sigterm, contextlib.closing(Checkpointer(directory)) as checkpointer:
        policy = CheckpointPolicy(trial.sigterm if trial else sigterm, bool(directory.mirror))
        progress = checkpointer.restore_progress() or TrainingProgress()
        if progress.is_within_stage:
            stage = f"stage {progress.stage}" if progress.stage else "pretraining"
            logger.info(
                "Resuming %s after %d epoch(s) and %d step(s).",
                stage,
                progress.epoch,
                progress.step,
            )
        writer = MetricsWriter(directory.path, progress.metrics_line_count, callback)
        with contextlib.closing(writer):
            yield TrainingLoop(seed, mesh, writer, checkpointer, progress, policy)
