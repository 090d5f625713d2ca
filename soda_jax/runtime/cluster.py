"""Multi-host coordination on JAX's distributed runtime. All of it also works in one process."""

import contextlib
import functools
import json
import logging
import os
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from soda_jax.errors import SodaError, format_error, get_first_line, require
from soda_jax.runtime.accelerators import has_gpu, has_tpu
from soda_jax.runtime.progress import console

_logger = logging.getLogger(__name__)

_MESSAGE_BYTES = 4096
_KEEPALIVE_INTERVAL_SECONDS = 5.0
_HEARTBEAT_TIMEOUT_VARIABLE = "SODA_JAX_HEARTBEAT_SECONDS"


def _is_cpu_selected() -> bool:
    return jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]


@functools.cache
def report_idle_accelerator() -> None:
    """Log a warning, once, if JAX fell back to the CPU on a host that has an accelerator."""
    if jax.default_backend() != "cpu" or _is_cpu_selected():
        return
    for name, extra, is_present in (("an NVIDIA GPU", "cuda", has_gpu), ("a TPU", "tpu", has_tpu)):
        if is_present():
            _logger.warning(
                "This machine has %s that JAX cannot use, so JAX runs on the CPU; "
                "check the driver and run pip install '.[%s]', or set JAX_PLATFORMS=cpu.",
                name,
                extra,
            )


def _is_tpu_selected() -> bool:
    # Unless JAX_PLATFORMS is set, importing JAX selects "tpu,cpu" if it finds a TPU and libtpu.
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return has_tpu() if platforms == "" else str(platforms).startswith("tpu")


def _count_slurm_processes() -> int:
    """Return how many processes Slurm started with this command, or 0 outside a job step."""
    # After `srun --pty bash`, the other tasks of the step never run what is typed in that shell.
    # Only an interactive shell moves its commands out of the session's process group.
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0) and os.getpgrp() != os.getsid(0):
        return 1
    # In the shell of `salloc`, SLURM_NTASKS counts the tasks of the whole allocation.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))


def _get_cluster_arguments() -> dict[str, Any] | None:
    """Return the `jax.distributed.initialize` arguments that JAX cannot detect.

    Returns None if this process is not part of a cluster.
    """
    if (slurm_process_count := _count_slurm_processes()) > 1:
        return {"num_processes": slurm_process_count, "cluster_detection_method": "slurm"}
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        process_count = os.environ.get("JAX_NUM_PROCESSES", "")
        process_id = os.environ.get("JAX_PROCESS_ID", "")
        require(
            process_count.isdigit()
            and process_id.isdigit()
            and int(process_id) < int(process_count),
            f"JAX_NUM_PROCESSES is {process_count!r} and JAX_PROCESS_ID is {process_id!r}; set "
            "integers with 0 <= JAX_PROCESS_ID < JAX_NUM_PROCESSES, or unset "
            "JAX_COORDINATOR_ADDRESS.",
        )
        return {
            "num_processes": int(process_count),
            "process_id": int(process_id),
            "cluster_detection_method": "deactivate",
        }
    return {} if _is_tpu_selected() and not slurm_process_count else None


def _disable_unshared_compilation_cache() -> None:
    """Disable JAX's persistent compilation cache unless every process sees the leader's files.

    Only the leader writes the cache, and XLA divides GPU autotuning among all processes. If only
    the leader has a cache hit, the others wait indefinitely for its autotuning results. Disabling
    that division instead would let processes select different kernels, which can deadlock too.
    """
    directory = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    was_enabled = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    jax.config.update("jax_enable_compilation_cache", False)  # The collectives below compile.
    probe_name = run_on_leader(lambda: f"probe-{uuid.uuid4().hex}")
    probe = epath.Path(directory) / probe_name if directory and was_enabled else None

    def write_probe() -> None:
        if probe:
            with contextlib.suppress(OSError):  # The cache is optional.
                probe.parent.mkdir(parents=True, exist_ok=True)
                probe.write_bytes(b"")

    run_on_leader(write_probe)
    is_visible = False
    with contextlib.suppress(OSError):
        is_visible = bool(probe and probe.exists())
    (is_unshared,) = all_reduce_max(not is_visible)
    if probe and is_visible and is_leader():
        probe.unlink()
    jax.config.update("jax_enable_compilation_cache", not is_unshared)
    compilation_cache.reset_cache()  # JAX reads that option only at its first compilation.
    if probe and is_unshared:
        _logger.info(
            "The compilation cache %s is not shared by all hosts, so it is disabled; "
            "set JAX_COMPILATION_CACHE_DIR to a shared, writable directory to enable it.",
            directory,
        )


def join_cluster() -> None:
    """Connect this process to the other hosts of its cluster, if it is part of one.

    Call it on every host, before any other use of JAX. It blocks until all hosts have joined. It
    detects, in this order, an `srun` with several tasks; an explicit coordinator given by
    `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES` and `JAX_PROCESS_ID`; and a Cloud TPU slice.
    Outside a cluster, or if `jax.distributed` is already initialized, it does nothing.

    Joining deliberately changes process-wide state:

    - It initializes `jax.distributed`, with a heartbeat timeout of `SODA_JAX_HEARTBEAT_SECONDS`
      (default 100).
    - It disables `jax_enable_preemption_service` and sets `jax_traceback_in_locations_limit` to 0.
    - It silences this library's progress bars on every host except the leader, process 0.
    - On GPUs, it disables `jax_enable_compilation_cache` unless all hosts share
      `jax_compilation_cache_dir`, so set that option first.

    Raises:
        SodaError: If `JAX_COORDINATOR_ADDRESS` is set without a valid `JAX_NUM_PROCESSES` and
            `JAX_PROCESS_ID`, if `SODA_JAX_HEARTBEAT_SECONDS` is not a non-negative integer, or if
            a TPU's metadata server is unreachable.
    """
    if jax.distributed.is_initialized() or (arguments := _get_cluster_arguments()) is None:
        return
    heartbeat_timeout_seconds = os.environ.get(_HEARTBEAT_TIMEOUT_VARIABLE, "100")
    require(
        heartbeat_timeout_seconds.isdigit(),
        f"{_HEARTBEAT_TIMEOUT_VARIABLE} is {heartbeat_timeout_seconds!r}; "
        "set it to an integer timeout in seconds, or unset it.",
    )
    # JAX's preemption service would intercept SIGTERM and ignore it outside training steps.
    jax.config.update("jax_enable_preemption_service", False)
    # With tracebacks embedded, hosts that reach one jitted function through different call stacks
    # compile different executables, whose collectives never rendezvous.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            **arguments, heartbeat_timeout_seconds=int(heartbeat_timeout_seconds)
        )
    except ValueError as error:
        if arguments or "coordinator_address should be defined" not in str(error):
            raise
        return  # JAX detected no slice, so this TPU host is the only one.
    except OSError as error:
        raise SodaError(
            f"Cannot detect the hosts of this TPU slice ({get_first_line(error)[:160]}); on a "
            "single host set TPU_SKIP_MDS_QUERY=1, and otherwise JAX_COORDINATOR_ADDRESS, "
            "JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from error
    console.quiet = not is_leader()
    if jax.default_backend() == "gpu" and jax.process_count() > 1:
        _disable_unshared_compilation_cache()


def is_leader() -> bool:
    return jax.process_index() == 0


def broadcast_from_leader[Result](arrays: Result) -> Result:
    """Return the leader's `arrays` on every host, where local results may differ by rounding."""
    return arrays if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(arrays)


def all_reduce_max(*values: int) -> list[int]:
    """Return the elementwise maximum of `values` over all processes."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def _broadcast_json(message: Any = None) -> Any:
    """Return the leader's `message`, whose JSON encoding must fit in `_MESSAGE_BYTES`."""
    payload = np.frombuffer(json.dumps(message).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return json.loads(broadcast_from_leader(payload).astype(np.uint8).tobytes())


def _run_with_keepalive(action: Callable[[], Any]) -> tuple[Any, str | None]:
    """Run `action` in a worker thread and return `(result, error_message)`.

    Broadcasts a periodic keepalive so that the collective on the other hosts does not time out.
    """
    executor = futures.ThreadPoolExecutor(1)
    future = executor.submit(action)
    executor.shutdown(wait=False)
    while futures.wait([future], _KEEPALIVE_INTERVAL_SECONDS).not_done:
        _broadcast_json()
    try:
        return future.result(), None
    except (SodaError, OSError) as error:
        return None, format_error(error)[: _MESSAGE_BYTES // 8]


def run_on_leader[Result](action: Callable[[], Result]) -> Result:
    """Run `action` on the leader only, and return its result or raise its error on every host.

    The result must be JSON-serializable within `_MESSAGE_BYTES`.
    """
    if jax.process_count() == 1:
        return action()
    outcome = _broadcast_json(_run_with_keepalive(action)) if is_leader() else None
    while outcome is None:
        outcome = _broadcast_json()
    result, error_message = outcome
    if error_message:
        raise SodaError(error_message)
    return result
