"""Tests of `ExecutableStore`, on small functions."""

import numpy as np

from soda_jax.kernels.reductions import normalize_l2
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh
from soda_jax.serving import executables
from soda_jax.serving.executables import ExecutableStore


def scale_rows(factor, rows):
    return factor * rows


def count_compilations(store, function=normalize_l2, static_arguments=(), row_count=1):
    """Call `function` through `store`, and check the result."""
    calls, rows = [], np.ones((row_count, 4), np.float32)
    store.before_compile = calls.append
    with store.activate():
        jitted = jit_with_sharding(function, Mesh.create(), len(static_arguments))
        actual = jitted(*static_arguments, rows)
    np.testing.assert_allclose(actual, function(*static_arguments, rows), 1e-6)
    return len(calls)


def test_store_loads_executable_of_another_store(tmp_path):
    assert [count_compilations(ExecutableStore(tmp_path)) for _ in range(2)] == [1, 0]


def test_store_compiles_new_shape(tmp_path):
    store = ExecutableStore(tmp_path)
    assert [count_compilations(store, row_count=count) for count in (1, 2, 1)] == [1, 1, 0]


def test_store_compiles_after_source_change(tmp_path, monkeypatch):
    count_compilations(ExecutableStore(tmp_path))
    monkeypatch.setattr(executables, "_compute_code_fingerprint", lambda: b"other")
    assert count_compilations(ExecutableStore(tmp_path)) == 1


def test_store_replaces_corrupt_file(tmp_path):
    count_compilations(ExecutableStore(tmp_path))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [count_compilations(ExecutableStore(tmp_path)) for _ in range(2)] == [1, 0]


def test_store_shares_user_code_only_in_memory(tmp_path):
    previous = ExecutableStore(tmp_path)
    count_compilations(previous, scale_rows, (2,))
    store = ExecutableStore(tmp_path, previous)
    assert [count_compilations(store, scale_rows, (factor,)) for factor in (2, 3)] == [0, 1]
    assert list(tmp_path.iterdir()) == []


def test_store_limits_file_count(tmp_path, monkeypatch):
    monkeypatch.setattr(executables, "MAX_FILE_COUNT", 1)
    for row_count in (1, 2):
        count_compilations(ExecutableStore(tmp_path), row_count=row_count)
    assert len(list(tmp_path.iterdir())) == 1


def test_store_warns_about_unwritable_directory(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert count_compilations(ExecutableStore(tmp_path / "file/cache")) == 1
    assert "Cannot store" in caplog.text
