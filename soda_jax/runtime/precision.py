"""Validation and resolution of the operand precision of matrix products."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp

from soda_jax.errors import require

_PRECISIONS = "auto", "float32", "bfloat16"


def check_precision(precision: str) -> None:
    """Raise `SodaError` unless `precision` is "auto", "float32" or "bfloat16"."""
    require(
        precision in _PRECISIONS,
        f"The precision {precision!r} is unknown; choose from {', '.join(_PRECISIONS)}.",
    )


@functools.cache
def get_operand_dtype(precision: str) -> jnp.dtype:
    """Return the dtype for `precision`. "auto" is bfloat16 on hardware with native support."""
    if precision != "auto":
        return jnp.dtype(precision)
    return jnp.dtype(jnp.bfloat16 if _has_native_bfloat16() else jnp.float32)


def _has_native_bfloat16() -> bool:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    return not getattr(device, "compute_capability", "").startswith(("6.", "7."))
