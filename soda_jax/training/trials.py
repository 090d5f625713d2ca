"""Trains several runs in lockstep, so that their epochs can be stacked.

Each trial is an ordinary training function in a coroutine, which suspends whenever it has steps to
run. The scheduler always runs the earliest steps. Trials therefore meet at every epoch, and one
that resumes from an older checkpoint catches up first.
"""

import collections
import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from soda_jax.errors import Terminated, get_first_line
from soda_jax.io.locks import acquire_lock
from soda_jax.runtime.coroutines import Coroutine, get_current_coroutine
from soda_jax.runtime.memory import (
    count_bytes,
    estimate_peak_bytes,
    get_accelerator_bytes,
    get_host_bytes,
)
from soda_jax.training.checkpoint_policy import catch_sigterm
from soda_jax.training.epoch import EpochJob, EpochResult, jit_step, run_job, select_step
from soda_jax.training.stacked_epoch import get_signature, is_duplicate, run_stack
from soda_jax.training.steps import copy_arrays

logger = logging.getLogger(__name__)

_MAX_TRIALS_PER_DEVICE = 16
_RESIDENT_MEMORY_SHARE, _WORKING_MEMORY_SHARE = 0.3, 0.5
# One trial of a larger model keeps a CPU busy, so a stack of them would only take more memory.
_CPU_WORKING_BYTES = 2**26
_HOST_BYTES_PER_EVENT = 100
_LOCK_POLL_SECONDS = 0.1


class _StepRequest(NamedTuple):
    position: tuple[int, ...]
    job: EpochJob


class Trial(Coroutine):
    """Suspends with a `_StepRequest`, or with the path of a lock that it is waiting for."""

    def __init__(self, name: str, function: Callable[[], object], sigterm: threading.Event):
        super().__init__(name, function)
        self.sigterm, self.holds_lock = sigterm, False

    def run_job(self, job: EpochJob, position: tuple[int, int, int]) -> EpochResult:
        """Wait for the result. `position` is the stage, the epoch and the step within it."""
        # Others may be waiting for the lock, so its holder has priority.
        return self.suspend(_StepRequest((not self.holds_lock, *position), job))


def get_current_trial() -> Trial | None:
    coroutine = get_current_coroutine()
    return coroutine if isinstance(coroutine, Trial) else None


@contextlib.contextmanager
def wait_for_lock(path: Path) -> Iterator[None]:
    """Acquire a lock. A trial must not block, since the holder may be a suspended trial."""
    trial = get_current_trial()
    if trial is None:
        with acquire_lock(path):
            yield
        return
    while True:
        with acquire_lock(path, blocking=False) as trial.holds_lock:
            if trial.holds_lock:
                yield
                trial.holds_lock = False
                return
        trial.suspend(path)


def _get_trial_device_count(job: EpochJob) -> int:
    return job.mesh.devices.shape["data"]


def _get_max_trial_count(job: EpochJob, event_count: int) -> int:
    """Every trial keeps its state, its best models and its tables between epochs."""
    resident_bytes = 2 * count_bytes(job.state) + count_bytes(job.inputs)
    host_count = get_host_bytes() / (resident_bytes + _HOST_BYTES_PER_EVENT * event_count)
    device_count = (get_accelerator_bytes() or math.inf) / resident_bytes
    count = int(_RESIDENT_MEMORY_SHARE * min(host_count, device_count))
    return max(min(count, _MAX_TRIALS_PER_DEVICE * _get_trial_device_count(job)), 1)


def _get_max_stack_size(job: EpochJob) -> int:
    batch = select_step(job.plan.build_steps(0, 1), 0)
    with jax.sharding.use_abstract_mesh(job.mesh.devices.abstract_mesh):
        jaxpr = jit_step(job.step).trace(job.state, *job.inputs, batch).jaxpr.jaxpr
    trial_bytes = estimate_peak_bytes(jaxpr) + count_bytes(job.state)
    accelerator_bytes = get_accelerator_bytes()
    budget = _WORKING_MEMORY_SHARE * accelerator_bytes if accelerator_bytes else _CPU_WORKING_BYTES
    return max(int(budget / trial_bytes) * _get_trial_device_count(job), 1)


class TrialScheduler:
    """`event_count` is the dataset's, of which every trial holds several indices."""

    def __init__(self, event_count: int):
        self._event_count = event_count
        self._max_stack_sizes: dict[Hashable, int] = {}
        self._compiled_sizes: dict[Hashable, set[int]] = collections.defaultdict(set)

    def run_trials(self, functions: Iterable[tuple[str, Callable[[], object]]]) -> None:
        """Call the named training functions, which must use one dataset and models of one size.

        Raises:
            BaseException: What a function raised. The others are cancelled, unless it was
                `Terminated`, in which case they save first.
        """
        with catch_sigterm() as sigterm:
            pending = (Trial(name, function, sigterm) for name, function in functions)
            pending = (x for x in itertools.takewhile(lambda _: not sigterm.is_set(), pending))
            for first in pending:
                self._run_cohort(first, pending)
            if sigterm.is_set():
                raise Terminated

    def _run_cohort(self, first: Trial, pending: Iterator[Trial]) -> None:
        """Start `first`, and as many others as fit once the size of its models is known."""
        trials, is_complete = [first], False
        try:
            _resume_trial(first)
            while active := [trial for trial in trials if not trial.is_finished]:
                if not is_complete and _has_built_models(first):
                    is_complete, job = True, first.request.job
                    max_count = _get_max_trial_count(job, self._event_count)
                    while len(trials) < max_count and (trial := next(pending, None)):
                        trials.append(trial)
                        _resume_trial(trial)
                        if trial.is_finished:
                            trials.pop()
                else:
                    self._advance_trials(active)
        finally:
            for trial in trials:
                trial.cancel()

    def _advance_trials(self, trials: Sequence[Trial]) -> None:
        runnable = [trial for trial in trials if isinstance(trial.request, _StepRequest)]
        position = min((trial.request.position for trial in runnable), default=None)
        groups = collections.defaultdict(list)
        for trial in runnable:
            if trial.request.position == position:
                groups[get_signature(trial.request.job)].append(trial)
        for signature, group in groups.items():
            responses = self._run_jobs(signature, [trial.request.job for trial in group])
            for trial, response in zip(group, responses, strict=True):
                _resume_trial(trial, response)
        if not runnable:
            time.sleep(_LOCK_POLL_SECONDS)
        for trial in trials:
            if isinstance(trial.request, Path):
                _resume_trial(trial, Terminated() if trial.sigterm.is_set() else None)

    def _run_jobs(self, signature: Hashable, jobs: Sequence[EpochJob]) -> list[Any]:
        """Return each job's result or exception. Equal jobs, such as a tokenizer's, run once."""
        classes: list[list[EpochJob]] = []
        for job in jobs:
            members = next((x for x in classes if is_duplicate(job, x[0])), None)
            classes.append([job]) if members is None else members.append(job)
        responses = {}
        while classes:
            size = self._select_stack_size(signature, classes[0][0], len(classes))
            stack, classes = classes[:size], classes[size:]
            results = self._run_stack(signature, stack, size) or map(_run_alone, stack)
            for (job, *duplicates), result in zip(stack, results, strict=True):
                responses[id(job)] = result
                for duplicate in duplicates:
                    responses[id(duplicate)] = _copy_result(result, job)
        return [responses[id(job)] for job in jobs]

    def _select_stack_size(self, signature: Hashable, job: EpochJob, job_count: int) -> int:
        """Split evenly. Pad by up to a half rather than compile, as when a trial stops early."""
        if job_count == 1:
            return 1
        if signature not in self._max_stack_sizes:
            self._max_stack_sizes[signature] = 1
            with contextlib.suppress(Exception):  # Running alone reports it to each trial.
                self._max_stack_sizes[signature] = _get_max_stack_size(job)
        max_size = self._max_stack_sizes[signature]
        size = math.ceil(job_count / math.ceil(job_count / max_size))
        shard_count = job.mesh.split_trials(size).trial_shard_count
        size += -size % shard_count
        compiled = (x for x in self._compiled_sizes[signature] if size <= x <= 2 * size)
        return min(compiled, default=size) if size > 1 else 1

    def _run_stack(
        self, signature: Hashable, classes: Sequence[Sequence[EpochJob]], size: int
    ) -> list[EpochResult] | None:
        if size == 1:
            return None
        duplicates = [job for members in classes for job in members[1:]]
        try:
            results = run_stack([members[0] for members in classes], size, duplicates)
        except Exception as error:  # Such as a custom loss that has no `vmap` rule.
            logger.warning("Trials run singly, since stacking failed: %s.", get_first_line(error))
            self._max_stack_sizes[signature] = 1
            return None
        if size not in self._compiled_sizes[signature]:
            logger.info("Training %d trials in one program.", len(classes))
            self._compiled_sizes[signature].add(size)
        return results


def _has_built_models(trial: Trial) -> bool:
    """Return whether the trial is past its shared work and its pretraining."""
    return isinstance(trial.request, _StepRequest) and trial.request.position >= (True, 1)


def _resume_trial(trial: Trial, response: Any = None) -> None:
    trial.resume(response)
    if trial.error and not (isinstance(trial.error, Terminated) and trial.sigterm.is_set()):
        raise trial.error


def _run_alone(equal_jobs: Sequence[EpochJob]) -> EpochResult | Exception:
    try:
        return run_job(equal_jobs[0], equal_jobs[1:])
    except Exception as error:
        return error


def _copy_result(result: EpochResult | Exception, job: EpochJob) -> EpochResult | Exception:
    if isinstance(result, Exception):
        return result
    return result._replace(state=job.mesh.shard_arrays(copy_arrays(result.state)))
