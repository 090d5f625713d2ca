"""Digests of configs, which change with any setting and with the code of a user's classes."""

import hashlib
import inspect
import json
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from soda_jax.config.fields import get_setting_fields, is_config, iterate_config_fields
from soda_jax.config.registry import BUILT_IN_MODULE

_DIGEST_LENGTH = 16
# Of jax.jit, staticmethod, functools.partial and property.
_WRAPPER_ATTRIBUTES = "__wrapped__", "func", "args", "keywords", "fget"
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def compute_digest(*configs: Any) -> str:
    """Hash every field, defaults included, so that a changed default gives a new digest.

    A field whose value equals its metadata's `digest_omits` is skipped, so that adding a setting
    leaves the digests of the recipes that do not use it unchanged.
    """
    tokens: list[Any] = []
    omitted_paths: set[str] = set()
    for path, value in iterate_config_fields(configs):
        if path in omitted_paths:
            continue
        if is_config(value):
            omitted_paths.update(f"{path}.{name}" for name in _list_omitted_fields(value))
            tokens += [path, *_CodeWalker(type(value)).iterate_tokens(type(value))]
        elif isinstance(value, int | float) and not isinstance(value, bool):
            tokens += [path, float(value)]  # A weight of 1 is one of 1.0.
        elif not isinstance(value, tuple):
            tokens += [path, *_CodeWalker(type(value)).iterate_tokens(value)]
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:_DIGEST_LENGTH]


def _list_omitted_fields(config: Any) -> list[str]:
    return [
        field.name
        for field in get_setting_fields(config)
        if "digest_omits" in field.metadata
        and getattr(config, field.name) == field.metadata["digest_omits"]
    ]


class _CodeWalker:
    """Describes loaded bytecode, and the user's functions, classes and constants that it names.

    Unlike source text, bytecode exists in a notebook, ignores comments, and is what actually runs.
    Libraries, this one included, are described by name only.
    """

    def __init__(self, root: type):
        self._package = root.__module__.partition(".")[0]
        self._visited: dict[int, Any] = {}

    def _is_user_module(self, name: str | None) -> bool:
        package = (name or "builtins").partition(".")[0]
        if package == BUILT_IN_MODULE or package in sys.stdlib_module_names:
            return False
        path = getattr(sys.modules.get(name or ""), "__file__", None) or ""
        return package == self._package or not path.startswith(_LIBRARY_DIRECTORIES)

    def iterate_tokens(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, str | bytes | int | float | np.generic):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield repr(sorted(map(repr, value)))
        elif hasattr(value, "__array__") and not isinstance(value, type):
            yield hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            yield getattr(value, "__name__", type(value).__name__)
            for child in self._list_children(value):
                yield from self.iterate_tokens(child)

    def _list_children(self, value: Any) -> list[Any]:
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, type):
            if not self._is_user_module(value.__module__):
                return []
            return [*value.__bases__, *filter(_is_written_member, vars(value).items())]
        if isinstance(value, types.FunctionType) and self._is_user_module(value.__module__):
            return self._list_function_references(value)
        if inspect.ismodule(value):
            return []
        if self._is_user_module(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        return [getattr(value, name, None) for name in _WRAPPER_ATTRIBUTES]

    def _list_function_references(self, function: types.FunctionType) -> list[Any]:
        names = list(_iterate_names(function.__code__))
        references = [function.__globals__[name] for name in names if name in function.__globals__]
        for reference in references:  # Grows, to follow `package.module.function`.
            if inspect.ismodule(reference) and self._is_user_module(reference.__name__):
                members = (vars(reference).get(name) for name in names)
                references += [m for m in members if all(m is not seen for seen in references)]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [function.__code__, *defaults, *cells, *references]


def _is_written_member(member: tuple[str, Any]) -> bool:
    """Exclude the dunder attributes that Python and dataclasses generate."""
    name, _ = member
    return not name.startswith("__") or name in ("__call__", "__init__", "__post_init__")


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
