"""The hardware and library versions that a measurement ran on."""

import contextlib
import importlib.metadata
import os
import platform

import jax

from soda_jax.runtime.precision import get_operand_dtype

_PEER_PACKAGES = "torch", "transformers", "cornac", "sentence-transformers"


def describe_machine() -> str:
    versions = [f"Python {platform.python_version()}", f"JAX {jax.__version__}"]
    for package in _PEER_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    device = jax.devices()[0].device_kind.replace("cpu", f"{platform.machine()} CPU")
    return f"{device} in {get_operand_dtype('auto')}, {os.cpu_count()} cores; {', '.join(versions)}"


def select_native_precisions(*precisions: str) -> tuple[str, ...]:
    """Return `precisions`, or only float32 where bfloat16 is emulated and 30 times slower."""
    return precisions if get_operand_dtype("auto") == "bfloat16" else ("float32",)
