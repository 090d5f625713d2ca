"""Counts the floating-point operations of jitted functions, and measures the machine's peak."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from harness.timing import time_interleaved
from soda_jax.embeddings import sentence_t5
from soda_jax.kernels.matmul import matmul
from soda_jax.retrieval import searcher
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh
from soda_jax.runtime.precision import get_operand_dtype
from soda_jax.training import epoch

_MATRIX_SIZE = 2048


def measure_peak_flops() -> float:
    """Return the FLOP/s of the fastest of 30 large matrix products at the default precision."""
    matrix = jnp.ones((_MATRIX_SIZE, _MATRIX_SIZE), get_operand_dtype("auto"))
    multiply = jit_with_sharding(
        lambda left, right: matmul(left, right, "auto"), Mesh.create({"data": 1})
    )
    jobs = {"product": lambda: multiply(matrix, matrix).block_until_ready()}
    return 2 * _MATRIX_SIZE**3 / time_interleaved(jobs, 30)["product"].min()


@dataclasses.dataclass
class Cost:
    seconds: float = 0.0
    flop_count: float = 0.0


@contextlib.contextmanager
def measure_cost() -> Iterator[Cost]:
    """Time the block, and sum XLA's FLOP counts of its training, search and text functions.

    The functions are analyzed after the timer stops.
    """
    call_counts: collections.Counter[Any] = collections.Counter()
    abstract_arguments: dict[Any, Any] = {}
    lock = threading.Lock()

    def jit_and_count(*jit_arguments: Any, **jit_options: Any) -> Callable[..., Any]:
        jitted = jit_with_sharding(*jit_arguments, **jit_options)

        def count_call(*arguments: Any) -> Any:
            key = jitted, *(array.shape for array in jax.tree.leaves(arguments[-1]))
            with lock:
                if key not in call_counts:
                    abstract_arguments[key] = jax.tree.map(_make_abstract, arguments)
                # XLA counts the body of a loop once.
                is_loop = jit_arguments[0] is epoch.loop_over_steps
                call_counts[key] += int(arguments[-2]) if is_loop else 1
            return jitted(*arguments)

        return count_call

    cost = Cost()
    with contextlib.ExitStack() as stack:
        for module in (epoch, searcher, sentence_t5):
            stack.enter_context(mock.patch.object(module, "jit_with_sharding", jit_and_count))
        start_time = time.perf_counter()
        yield cost
        cost.seconds = time.perf_counter() - start_time
    for key, call_count in call_counts.items():
        analysis = key[0].lower(*abstract_arguments[key]).cost_analysis()
        cost.flop_count += call_count * analysis["flops"]


def _make_abstract(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "shape") else value
