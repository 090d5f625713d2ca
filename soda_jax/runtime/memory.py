"""Estimates of the memory that a function needs, and of the memory that there is."""

import collections
import math
import os
from typing import Any

import jax
from jax.extend import core


def count_bytes(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def get_host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_accelerator_bytes() -> int | None:
    """Return what JAX may allocate on one device, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def estimate_peak_bytes(jaxpr: core.Jaxpr) -> int:
    """Return the peak size of the live intermediates, in program order. XLA's fusion lowers it.

    >>> square_twice = jax.make_jaxpr(lambda x: ((x * x) ** 2).sum())
    >>> estimate_peak_bytes(square_twice(jax.ShapeDtypeStruct((100,), "float32")).jaxpr)
    800
    """
    last_uses = {id(x): index for index, eqn in enumerate(jaxpr.eqns) for x in eqn.invars}
    last_uses |= {id(variable): len(jaxpr.eqns) for variable in jaxpr.outvars}
    freed_bytes: collections.Counter[int] = collections.Counter()
    live_bytes = peak_bytes = 0
    for index, equation in enumerate(jaxpr.eqns):
        nested_bytes = map(estimate_peak_bytes, core.jaxprs_in_params(equation.params))
        peak_bytes = max(peak_bytes, live_bytes + max(nested_bytes, default=0))
        for variable in equation.outvars:
            array: Any = variable.aval
            size = math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "shape") else 0
            live_bytes += size
            freed_bytes[last_uses.get(id(variable), index)] += size
        peak_bytes = max(peak_bytes, live_bytes)
        live_bytes -= freed_bytes[index]
    return peak_bytes
