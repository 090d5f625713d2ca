"""A model's compiled functions, which load from disk without tracing and are freed with the model.

JAX's compilation cache is keyed by the traced program, and tracing takes seconds, under the GIL.
These keys are computed from the source code and the arguments instead.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import logging
import os
import pickle
import platform
import re
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable

from soda_jax.errors import get_first_line
from soda_jax.io.filesystem import write_atomically
from soda_jax.runtime.compilation import create_jitted, current_compiler
from soda_jax.runtime.mesh import Mesh

MAX_FILE_COUNT = 256
_SUFFIX, _FORMAT_VERSION = ".executable", b"1"
_UNTRACED_PACKAGES = "serving", "report", "cli"
_DISTRIBUTIONS = "jax", "jaxlib", "flax", "numpy"
_FINGERPRINTED_PACKAGES = {"soda_jax", *_DISTRIBUTIONS, *sys.stdlib_module_names} - {"__main__"}
# Multi-device computations must start in the same order on every device.
_MULTI_DEVICE_LOCK = threading.Lock()

_logger = logging.getLogger(__name__)


class MissingExecutableError(Exception):
    """An executable is not on disk, and another process could compile it."""


class _Signature(NamedTuple):
    function: Callable[..., Any]
    mesh: Mesh
    static_arguments: tuple[Any, ...]
    structures: tuple[Any, Any]
    """Of the presharded arguments, and of the batch."""
    array_types: tuple[tuple[Any, ...], ...]


class _KeyPickler(pickle.Pickler):
    """Serializes equal signatures to equal bytes, which are only hashed.

    Attributes:
        has_user_code: Whether the signature refers to code that the fingerprint does not cover.
    """

    def __init__(self, file: io.BytesIO):
        super().__init__(file)
        self.fast, self.has_user_code = True, False  # The memo depends on object identities.

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, Mesh):
            return repr(value.devices.shape), value.devices.device_ids.tolist()
        if not isinstance(value, type | types.FunctionType):
            return None
        package = value.__module__.partition(".")[0]
        if package in _FINGERPRINTED_PACKAGES and "<locals>" not in value.__qualname__:
            return f"{value.__module__}.{value.__qualname__}"
        self.has_user_code = True
        return id(value)


@functools.cache
def _compute_code_fingerprint() -> bytes:
    """Hash the source once, since the files may change after this process has imported them."""
    digest, package = hashlib.sha256(_FORMAT_VERSION), Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        if path.relative_to(package).parts[0] not in _UNTRACED_PACKAGES:
            digest.update(path.read_bytes())
    cpu_info = Path("/proc/cpuinfo")
    cpu_text = cpu_info.read_text() if cpu_info.exists() else platform.processor()
    device = jax.devices()[0]
    environment = (
        sys.version,
        [importlib.metadata.version(name) for name in _DISTRIBUTIONS],
        (device.client.platform_version, device.device_kind),
        re.findall(r"^(?:flags|Features).*", cpu_text, re.MULTILINE)[:1] or cpu_text,
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    )
    return digest.digest() + repr(environment).encode()


def _compute_key(signature: _Signature) -> tuple[str, bool]:
    """Return the key of an executable, and whether it is valid in other processes."""
    file = io.BytesIO()
    pickler = _KeyPickler(file)
    settings = "jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable"
    try:
        pickler.dump((signature, [getattr(jax.config, name) for name in settings]))
    except Exception:  # A user's module may hold any static value.
        return os.urandom(16).hex(), False
    digest = hashlib.sha256(_compute_code_fingerprint() + file.getvalue())
    return digest.hexdigest(), not pickler.has_user_code


def _compile_function(signature: _Signature, name: str, arrays: list[Any], batch: list[Any]) -> Any:
    """The executable takes flat lists, so that models with equal structures can share it."""

    def call_function(arrays: list[Any], batch: list[Any]) -> Any:
        arguments, rows = map(
            jax.tree.unflatten, signature.structures, (arrays, batch), strict=True
        )
        return signature.function(*signature.static_arguments, *arguments, rows)

    call_function.__name__ = name
    return create_jitted(call_function, signature.mesh).lower(arrays, batch).compile()


class ExecutableStore:
    """Replaces `jit_with_sharding` for one model.

    Args:
        directory: Holds pickled executables, so it must be as trusted as JAX's compilation cache.
        previous: The store of the model that this one replaces, whose executables it may reuse.

    Attributes:
        before_compile: Called before each compilation, with whether its result will be stored.
            It may raise to prevent it.
        pause: Called between the steps of loading. It may sleep, to leave the CPU to requests.
    """

    def __init__(self, directory: Path, previous: ExecutableStore | None = None):
        self.before_compile: Callable[[bool], None] = lambda _: None
        self.pause: Callable[[], object] = lambda: None
        self._directory, self._lock = directory, threading.Lock()
        self._reusable: dict[str, Any] = dict(previous._by_key) if previous else {}
        self._by_key: dict[str, Any] = {}
        self._by_signature: dict[_Signature, Any] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Use this store in the current thread for the duration of the context."""
        with current_compiler.set(lambda *key: functools.partial(self._call_function, *key)):
            yield

    def release_unused(self) -> None:
        """Drop the executables of `previous` that this model has not called."""
        self._reusable = {}

    def _call_function(
        self, function: Callable[..., Any], mesh: Mesh, static: int, *arguments: Any
    ) -> Any:
        arrays, structure = jax.tree.flatten(arguments[static:-1])
        batch, batch_structure = jax.tree.flatten(arguments[-1])
        array_types = tuple(map(_get_array_type, arrays + batch))
        structures = structure, batch_structure
        signature = _Signature(function, mesh, arguments[:static], structures, array_types)
        executable = self._by_signature.get(signature)
        if executable is None:
            with self._lock:
                executable = self._find_executable(signature, arrays, batch)
                self._by_signature[signature] = executable
        with _MULTI_DEVICE_LOCK if mesh.size > 1 else contextlib.nullcontext():
            return executable(arrays, batch)

    def _find_executable(self, signature: _Signature, arrays: list[Any], batch: list[Any]) -> Any:
        self.pause()
        key, is_portable = _compute_key(signature)
        self.pause()
        path = self._directory / f"{key}{_SUFFIX}"
        executable = self._by_key.get(key) or self._reusable.get(key)
        if executable is None and is_portable:
            executable = _load_executable(path, signature.mesh)
        if executable is None:
            self.before_compile(is_portable)
            # A unique name bypasses JAX's cache, whose executables serialize without their code.
            name = signature.function.__name__ + (os.urandom(8).hex() if is_portable else "")
            executable = _compile_function(signature, name, arrays, batch)
            if is_portable:
                _save_executable(path, executable)
        self._by_key[key] = executable
        self.pause()
        return executable


def _get_array_type(array: Any) -> tuple[Any, ...]:
    if isinstance(array, jax.Array | np.ndarray | np.generic):
        return array.shape, array.dtype
    return (type(array),)


def _load_executable(path: Path, mesh: Mesh) -> Any:
    """Return None if `path` is missing or corrupt, which zlib's checksum detects."""
    try:
        code, in_tree, out_tree = pickle.loads(zlib.decompress(path.read_bytes()))
        devices = list(mesh.devices.devices.flat)
        executable = serialize_executable.deserialize_and_load(
            code, in_tree, out_tree, execution_devices=devices
        )
    except Exception:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return executable


def _save_executable(path: Path, executable: Any) -> None:
    """Also delete the least recently used files beyond `MAX_FILE_COUNT`."""
    try:
        content = zlib.compress(pickle.dumps(serialize_executable.serialize(executable)))
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        paths = sorted(path.parent.glob(f"*{_SUFFIX}"), key=os.path.getmtime)
        for stale_path in paths[:-MAX_FILE_COUNT]:
            stale_path.unlink(missing_ok=True)
    except Exception as error:
        _logger.warning(
            "Cannot store a compiled function in %s (%s), so the next start compiles it again.",
            path.parent,
            get_first_line(error),
        )
