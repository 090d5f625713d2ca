"""Tests of the allocator settings, in subprocesses because the settings cannot be undone."""

import json
import os
import platform
import subprocess
import sys

import pytest

from soda_jax.runtime import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")

FRAGMENTATION_SCRIPT = """
import mmap, pathlib
from soda_jax.runtime.allocator import HeapMonitor, tune_allocator
tune_allocator()
import numpy as np

def read_resident_megabytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE // 2**20

# The 64 MB blocks separate the large buffers from one another and from the top of the heap.
buffers = [np.empty(size, np.uint8) for size in [300 * 2**20, 2**26] * 3]
monitor, baseline, megabytes = HeapMonitor(), read_resident_megabytes(), []
for index in (0, 2, 4):
    buffers[index][:] = 1
    monitor.check_heap()
    megabytes.append(read_resident_megabytes() - baseline)
    buffers[index] = None
print(megabytes)
"""

LIBRARY_SCRIPT = """
import ctypes, json, sys

class MallocInfo(ctypes.Structure):
    _fields_ = [("unused", ctypes.c_int * 3), ("mmap_count", ctypes.c_int), ("_", ctypes.c_int * 6)]

libc, symbols = ctypes.CDLL(None), set()
libc.mallinfo.restype = MallocInfo

def record_symbol_lookup(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] in ("mallopt", "malloc_trim", "madvise"):
        symbols.add(arguments[1])

def observe_allocator():
    initial_count = libc.mallinfo().mmap_count
    buffer = np.empty(2**29, np.uint8)
    return {"symbols": sorted(symbols), "uses_mmap": libc.mallinfo().mmap_count > initial_count}

sys.addaudithook(record_symbol_lookup)
import soda_jax
import numpy as np, pyarrow as pa
from soda_jax.runtime.allocator import HeapMonitor, release_memory

exports = [getattr(soda_jax, name) for name in soda_jax.__all__]
events = np.arange(200)
interactions = pa.table({"user": events // 5, "item": events * 7 % 31, "time": events})
recipe = soda_jax.load_recipe("sasrec.gin", sys.argv[1], EPOCHS=1)
soda_jax.fit(interactions, out=sys.argv[2], recipe=recipe).recommend([["7"]], k=1)

release_memory()
monitor = HeapMonitor()
resident_buffer = np.ones(300 * 2**20, np.uint8)  # Large enough for an active monitor to trim.
monitor.check_heap()
del resident_buffer

before_tuning = observe_allocator()
soda_jax.tune_allocator()
print(json.dumps({"before_tuning": before_tuning, "after_tuning": observe_allocator()}))
"""


def run_script(script, *arguments):
    """Run `script` on the CPU and parse its standard output as JSON."""
    process = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    directory = tmp_path_factory.mktemp("allocator")
    (directory / "tiny.gin").write_text("SasRecConfig.width = 8\nSasRecConfig.layers = 1\n")
    return run_script(LIBRARY_SCRIPT, directory / "tiny.gin", directory / "run")


def test_library_calls_do_not_change_allocator(observations):
    assert observations["before_tuning"] == {"symbols": [], "uses_mmap": True}


def test_tune_allocator_disables_mmap_through_mallopt(observations):
    assert observations["after_tuning"] == {"symbols": ["madvise", "mallopt"], "uses_mmap": False}


def test_check_heap_releases_freed_buffers_at_every_second_relocation():
    assert run_script(FRAGMENTATION_SCRIPT) == pytest.approx([300, 600, 300], abs=50)


@pytest.mark.parametrize(("platforms", "expected"), [("", False), ("cpu", True)])
def test_can_tune_allocator_on_gpu_host_only_if_cpu_is_selected(monkeypatch, platforms, expected):
    monkeypatch.setattr(allocator, "has_gpu", lambda: True)
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    assert allocator._can_tune_allocator() == expected
