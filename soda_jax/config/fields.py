"""Iterates over nested configs, to check, record and compare their settings."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterator
from typing import Any

from soda_jax.errors import require


def get_setting_fields(config: Any) -> list[dataclasses.Field]:
    """Return the fields of a dataclass that determine results: those that equality compares."""
    return [field for field in dataclasses.fields(config) if field.init and field.compare]


def get_setting_values(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in get_setting_fields(config)}


def is_config(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def iterate_config_fields(value: Any, path: str = "Recipe") -> Iterator[tuple[str, Any]]:
    """Yield `value` and everything nested in it, with paths such as `Recipe.stages[0].share`."""
    yield path, value
    if is_config(value):
        for name, child in get_setting_values(value).items():
            yield from iterate_config_fields(child, f"{path}.{name}")
    elif isinstance(value, tuple):
        for index, child in enumerate(value):
            yield from iterate_config_fields(child, f"{path}[{index}]")


def format_setting(value: Any) -> str:
    """Format a value without its children, which have separate paths."""
    if isinstance(value, tuple):
        return f"{len(value)} long"
    return type(value).__name__ if is_config(value) else repr(value)


def check_field_types(config: Any, path: str) -> None:
    """Check values against their annotations, since gin passes on whatever was typed."""
    for field in get_setting_fields(config):
        value, annotation = getattr(config, field.name), field.type
        if annotation in (int, float):
            is_numeric = isinstance(value, int | annotation) and not isinstance(value, bool)  # type: ignore[operator]
            is_valid = is_numeric and 0 <= value < math.inf
            expected = "a whole number from 0" if annotation is int else "a number from 0"
        else:
            annotation = tuple if typing.get_origin(annotation) is tuple else annotation
            members = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else ()
            classes = members or (annotation,)
            is_checkable = all(isinstance(cls, type) and cls is not Any for cls in classes)
            is_valid = not is_checkable or isinstance(value, classes)  # type: ignore[arg-type]
            expected = f"a {annotation if members else getattr(annotation, '__name__', '')}"
        require(is_valid, f"{path}.{field.name} is {value!r}; set it to {expected}.")
