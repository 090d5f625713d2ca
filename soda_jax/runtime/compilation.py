"""Jit compilation for a mesh, and data transfer to and from the compiled functions."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from soda_jax.io.blocks import release_mapped_pages
from soda_jax.runtime.mesh import Mesh

CPU_COMPILER_OPTIONS = {
    # Fusing reductions into the matmul kernels is slower than XLA's generated loops.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}
_THREAD_COUNT = 3
_ROWS_PER_DEVICE = 4096

type Compiler = Callable[[Callable[..., Any], Mesh, int], Callable[..., Any]]
"""Takes the first three arguments of `jit_with_sharding`, and returns what it would."""

current_compiler: ContextVar[Compiler | None] = ContextVar("current_compiler", default=None)
"""A server sets this, to control when executables are compiled and freed."""


def jit_with_sharding(
    function: Callable[..., Any],
    mesh: Mesh,
    static: int = 0,
    donate_first: bool = False,
    constrain_outputs: bool = True,
) -> Callable[..., Any]:
    """Jit `function` with `static` leading static arguments and the last one sharded by row.

    The other arguments come from `Mesh.shard_arrays`, and the outputs follow the same rules.
    """
    compiler = current_compiler.get()
    if compiler and constrain_outputs and not donate_first:
        return compiler(function, mesh, static)
    return _get_jitted(function, mesh, static, donate_first, constrain_outputs)


def create_jitted(
    function: Callable[..., Any],
    mesh: Mesh,
    static: int = 0,
    donate_first: bool = False,
    constrain_outputs: bool = True,
) -> Any:
    """As `jit_with_sharding`, but uncached, so that the executables are freed with the result."""

    @functools.wraps(function)
    def call_on_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.devices.abstract_mesh):
            outputs = function(*arguments)
        if not constrain_outputs:
            return outputs
        return jax.lax.with_sharding_constraint(outputs, mesh.get_shardings(outputs))

    presharded_count = len(inspect.signature(function).parameters) - static - 1
    return jax.jit(
        call_on_mesh,
        in_shardings=(*[None] * presharded_count, mesh.batch_sharding),
        static_argnums=range(static),
        donate_argnums=(static,) if donate_first else (),
        compiler_options=CPU_COMPILER_OPTIONS if jax.default_backend() == "cpu" else None,
    )


_get_jitted = functools.cache(create_jitted)


def compile_in_background(jitted: Any, static: Sequence[Any], *arguments: Any) -> Future[Any]:
    """Fill the caches for a later call with arguments like these, which may be donated by then."""

    def describe_array(array: Any) -> Any:
        if not isinstance(array, jax.Array):
            return array
        return jax.ShapeDtypeStruct(
            array.shape, array.dtype, sharding=array.sharding, weak_type=array.weak_type
        )

    abstract_arguments, executor = jax.tree.map(describe_array, arguments), ThreadPoolExecutor(1)
    future = executor.submit(lambda: jitted.lower(*static, *abstract_arguments).compile())
    executor.shutdown(wait=False)
    return future


def map_concurrently[Tree](
    mesh: Mesh, function: Callable[[Any], Tree], inputs: Sequence[Any]
) -> Iterator[Tree]:
    """Map a `function` that blocks on the device, using threads to overlap host and device work.

    Multi-device computations must start in the same order on every device, so they run serially.
    """
    if mesh.size > 1 or len(inputs) == 1:
        yield from map(function, inputs)
    else:
        with ThreadPoolExecutor(_THREAD_COUNT) as executor:
            yield from executor.map(function, inputs)


def map_in_chunks(function: Callable[..., jax.Array], mesh: Mesh, *arguments: Any) -> np.ndarray:
    """Jit `function` and apply it to equal-sized row chunks of the last argument, a host table."""
    *sharded_arguments, table = arguments
    chunk_count = -(-len(table) // (_ROWS_PER_DEVICE * mesh.batch_shard_count))
    chunk_size = -(-len(table) // chunk_count)
    starts = np.minimum(np.arange(chunk_count) * chunk_size, len(table) - chunk_size)
    jitted_function = jit_with_sharding(function, mesh)

    def process_chunk(start: int) -> np.ndarray:
        chunk = mesh.shard_batch(np.asarray(table[start : start + chunk_size]))
        return np.asarray(jitted_function(*sharded_arguments, chunk))[:chunk_size]

    output = None
    chunks = map_concurrently(mesh, process_chunk, starts.tolist())
    for start, chunk in zip(starts, chunks, strict=True):
        output = np.empty((len(table), *chunk.shape[1:]), chunk.dtype) if output is None else output
        output[start : start + chunk_size] = chunk
    release_mapped_pages(table)
    assert output is not None
    return output


def copy_to_host(tree: Any) -> Any:
    """Gather every array of `tree` into a complete NumPy array on every host."""

    def gather_array(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            replicated = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
            array = jax.device_put(array, replicated)
        return np.asarray(array)

    return jax.tree.map(gather_array, tree)
