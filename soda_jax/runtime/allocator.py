"""Opt-in glibc allocator settings that speed up training steps on a CPU."""

import ctypes
import functools
import mmap
import os
import platform
from pathlib import Path

from soda_jax.runtime.accelerators import has_gpu, has_tpu

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_HUGE_PAGE_REGION_BYTES = 3 * 2**29
_MIN_RELOCATION_BYTES = 2**28
_STATM_PATH = Path("/proc/self/statm")

# Set only by `tune_allocator`. While it is None, this module does not touch the allocator.
_tuned_libc: ctypes.CDLL | None = None


@functools.cache
def tune_allocator() -> None:
    """Configure glibc's allocator for faster CPU training, for the lifetime of the process.

    By default XLA's temporary buffers are unmapped and page-faulted again at every step. After
    this call the process uses a single heap, backed by transparent huge pages, and retains up to
    2 GB of freed memory for reuse. Training then also trims that heap between stages and when it
    fragments. The command line calls this function; the library never does.

    Call it before any thread starts, and so before importing PyArrow or pandas. An earlier thread
    creates a second arena, in which buffers over 64 MB are still faulted in at every step.

    The call has no effect without glibc, on a host with a GPU or TPU unless `JAX_PLATFORMS=cpu`,
    or when repeated. It cannot be undone.
    """
    global _tuned_libc
    if not _can_tune_allocator():
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    for option, value in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    _reserve_huge_pages(libc)
    _tuned_libc = libc


def release_memory() -> None:
    """Return freed heap memory to the OS. Does nothing unless `tune_allocator` took effect."""
    if _tuned_libc:
        _tuned_libc.malloc_trim(0)


class HeapMonitor:
    """Trims the heap when large steps fragment it. Inactive unless `tune_allocator` took effect.

    glibc cannot reuse a freed aligned block for an aligned request of the same size. A step's
    temporary buffer therefore relocates within the heap, and its earlier regions stay resident.
    """

    def __init__(self) -> None:
        self._libc = _tuned_libc
        self._resident_bytes = _read_resident_bytes() if self._libc else 0
        self._relocation_count = 1  # Earlier work may have left a region resident.

    def check_heap(self) -> None:
        """Trim at every second relocation, since a buffer often alternates between two regions."""
        if not self._libc:
            return
        previous_bytes, self._resident_bytes = self._resident_bytes, _read_resident_bytes()
        self._relocation_count += self._resident_bytes - previous_bytes > _MIN_RELOCATION_BYTES
        if self._relocation_count == 2:
            release_memory()
            _reserve_huge_pages(self._libc)
            self._relocation_count, self._resident_bytes = 0, _read_resident_bytes()


def _can_tune_allocator() -> bool:
    # An accelerator's compiler threads would contend for the single arena.
    uses_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not (has_gpu() or has_tpu())
    return uses_cpu and platform.libc_ver()[0] == "glibc"


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """Mark a heap region `MADV_HUGEPAGE`. This outlasts `free`; unused pages cost no memory."""
    size = ctypes.c_size_t(_HUGE_PAGE_REGION_BYTES)
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


def _read_resident_bytes() -> int:
    return int(_STATM_PATH.read_text().split()[1]) * mmap.PAGESIZE
