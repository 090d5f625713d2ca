"""Writes a recipe as a self-contained gin file, with every default spelled out."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from soda_jax.config.fields import get_setting_values, is_config, iterate_config_fields
from soda_jax.config.gin_bindings import BindingName, Evaluator, Macro, Reference, Setup
from soda_jax.config.recipe import Recipe
from soda_jax.config.registry import get_module_name, is_built_in

type Bindings = dict[BindingName, Any]


def format_recipe(recipe: Recipe) -> str:
    """Return gin text that loads as `recipe`."""
    if recipe.gin_text:
        return recipe.gin_text
    bindings: Bindings = {BindingName("", "MESH"): recipe.mesh and dict(recipe.mesh)}
    bindings[BindingName("", Setup.__name__, "mesh")] = Macro("MESH")
    bindings[BindingName("", Setup.__name__, "recipe")] = _bind_value(recipe, "", bindings)
    return _format_bindings(bindings)


def pin_settings(gin_text: str, recipe: Recipe, values: Mapping[str, float]) -> str:
    """Give the text of `recipe` new `values` by path, in the macro of a setting that has one."""
    configs = dict(iterate_config_fields(recipe))
    for path, value in values.items():
        parent, _, name = path.rpartition(".")
        binding = rf"(?:\S+[/.])?{type(configs[parent]).__name__}\.{name}"
        while macro := re.search(rf"(?m)^{binding} = %(\S+)$", gin_text):
            binding = re.escape(macro[1])
        gin_text = re.sub(rf"(?m)^({binding}) = .*$", rf"\1 = {value}", gin_text)
    return gin_text


def format_evaluated_bindings(evaluator: Evaluator, imports: Iterable[str]) -> str:
    """Return the bindings that were used, with their macros and scopes."""
    bindings = dict(evaluator.macros)
    for scope, selector, result, arguments in evaluator.calls:
        is_direct = is_config(result) and selector.rpartition(".")[2] == type(result).__name__
        for name, value in get_setting_values(result).items() if is_direct else ():
            if name not in arguments:
                default = _bind_value(value, f"{scope}_{type(result).__name__}_{name}", bindings)
                bindings[BindingName(scope, selector, name)] = default
        bindings |= {BindingName(scope, selector, name): x for name, x in arguments.items()}
    return "".join(f"import {module}\n" for module in imports) + _format_bindings(bindings)


def _bind_value(value: Any, path: str, bindings: Bindings) -> Any:
    """Return the gin form of `value`. Each nested config is bound under a scope named `path`."""
    if isinstance(value, tuple):
        return tuple(_bind_value(x, f"{path}_{index}", bindings) for index, x in enumerate(value))
    if not is_config(value):
        return value.item() if isinstance(value, np.generic) else value
    cls, scope = type(value), re.sub(r"\W", "_", path).strip("_")
    module = None if is_built_in(cls) else get_module_name(cls)
    selector = f"{module}.{cls.__name__}" if module else cls.__name__
    for name, child in get_setting_values(value).items():
        bindings[BindingName(scope, selector, name)] = _bind_value(
            child, f"{scope}_{name}", bindings
        )
    return Reference(f"{scope}/{selector}" if scope else selector)


def _format_bindings(bindings: Bindings) -> str:
    def get_section(name: BindingName) -> tuple[str, ...]:
        return (name.selector, name.scope) if name.parameter else ()

    names = sorted(bindings, key=lambda name: (get_section(name), name))
    return "\n".join(
        "".join(f"{name} = {bindings[name]!r}\n" for name in section)
        for _, section in itertools.groupby(names, get_section)
    )
