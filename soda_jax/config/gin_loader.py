"""Builds a recipe from gin files and overrides, and rejects settings that would have no effect."""

import ast
import dataclasses
import logging
import tokenize
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from soda_jax.config.gin_bindings import (
    BindingName,
    Evaluator,
    Setup,
    find_configurable,
    import_modules,
    list_parameters,
    parse_gin_text,
)
from soda_jax.config.gin_files import GinSection, find_gin_file, list_shipped_macros, read_gin_file
from soda_jax.config.gin_writer import format_evaluated_bindings
from soda_jax.config.inactive import find_inactive_settings
from soda_jax.config.recipe import Recipe
from soda_jax.errors import SodaError, get_first_line, require, suggest_name
from soda_jax.optimizers.base import Optimizer

logger = logging.getLogger(__name__)

_ROOT_BINDING = BindingName("", Setup.__name__, "recipe")
_PARSE_ERRORS = SyntaxError, ValueError, TypeError, ImportError, RecursionError, tokenize.TokenError


class InactiveSettingError(SodaError):
    """A setting is in a part of the recipe that other settings have turned off."""


def load_recipe(*gin_files: str, **macros: Any) -> Recipe:
    """Load a recipe from gin files. The program's own gin bindings are neither read nor changed.

    Args:
        *gin_files: Paths or shipped names: a method, then any add-ons. With none, `default.gin`.
        **macros: Values of macros such as `EPOCHS`, or of settings such as `Recipe.beam`.

    Returns:
        The recipe, with its mesh.

    Raises:
        SodaError: If a file is missing, or a setting is unknown, invalid or has no effect.

    >>> load_recipe("soda_tiger.gin", "one_pass.gin", EPOCHS=3).epochs
    3
    """
    return resolve_recipe(gin_files, [f"{name}={value!r}" for name, value in macros.items()])


def resolve_recipe(
    gin_files: Sequence[str] = (), overrides: Sequence[str] = (), allow_inactive: bool = False
) -> Recipe:
    """As `load_recipe`, with overrides such as `"EPOCHS=10"`.

    `allow_inactive` suppresses `InactiveSettingError`, for a sweep that turns a part on and off.
    """
    paths = [find_gin_file(name) for name in gin_files or ["default.gin"]]
    try:
        files = [(path, list(read_gin_file(path))) for path in paths]
        override_section = GinSection(
            parse_gin_text("\n".join(map(_quote_value, overrides))), False
        )
        return _build_recipe(files, override_section, allow_inactive)
    except _PARSE_ERRORS as error:
        raise SodaError(
            f"The gin settings cannot be read ({get_first_line(error)}); "
            "see docs/reference.md for their syntax."
        ) from error


def load_stored_recipe(path: Path) -> Recipe:
    """Load a run's `config.gin` without its imports, since a run must not cause any."""
    parsed = parse_gin_text(path.read_text())._replace(imports=[])
    sections = [GinSection(parsed, is_shipped=True)]
    return _build_recipe([(path, sections)], GinSection(parse_gin_text(""), False), True)


def _quote_value(override: str) -> str:
    """Quote a bare word or path, since a shell removes the quotes that gin requires."""
    name, equals, value = override.partition("=")
    require(equals and value, f"The override {override} has no value; write NAME=VALUE.")
    try:
        ast.literal_eval(value)
    except ValueError, SyntaxError:
        value = value if value[0] in "@%([{" else repr(value)
    return f"{name} = {value}"


def _list_names(sections: Iterable[GinSection]) -> list[BindingName]:
    return [name.without_module() for section in sections for name in section.parsed.bindings]


def _build_recipe(
    files: Sequence[tuple[Path, list[GinSection]]], overrides: GinSection, allow_inactive: bool
) -> Recipe:
    groups = [*(sections for _, sections in files), [overrides]]
    is_method = [_ROOT_BINDING in _list_names(sections) for sections in groups]
    require(
        is_method[0] and not any(is_method[1:]),
        "Name one method first and its add-ons after it, such as tiger.gin, then one_pass.gin.",
    )
    sections = [section for group in groups for section in group]
    # Shipped add-ons orphan settings of the files before them on purpose.
    user_sections = [section for section in sections if not section.is_shipped]
    imports = dict.fromkeys(module for section in sections for module in section.parsed.imports)
    import_modules(imports)
    for section in user_sections:
        for name in section.parsed.bindings:
            _check_parameter_name(name)

    evaluator = Evaluator(
        {
            name.without_module(): value
            for section in sections
            for name, value in section.parsed.bindings.items()
        }
    )
    setup = evaluator.call_configurable(Setup.__name__)
    require(isinstance(setup.recipe, Recipe), "Setup.recipe is not a recipe; set it to @Recipe().")
    used_names = {use.binding for use in evaluator.uses}
    for name in _list_names(user_sections):
        if name not in used_names:
            raise SodaError(_explain_unused_binding(name, evaluator))
    inactive = {} if allow_inactive else _find_inactive_bindings(setup.recipe, evaluator)
    for path, file_sections in files:
        _check_file_effect(path, file_sections, used_names, inactive)
    for name in _list_names([overrides]):
        if name in inactive:
            raise InactiveSettingError(f"{name} has no effect, since {inactive[name]}; remove it.")

    recipe = dataclasses.replace(setup.recipe, mesh=setup.mesh)
    object.__setattr__(recipe, "gin_text", format_evaluated_bindings(evaluator, imports))
    return recipe


def _check_parameter_name(name: BindingName) -> None:
    if name.parameter:
        parameters = list_parameters(find_configurable(name.selector))
        class_name = name.without_module().selector
        settings = [f"{class_name}.{parameter}" for parameter in parameters]
        require(
            name.parameter in parameters,
            f"{name} is not a setting. {suggest_name(f'{class_name}.{name.parameter}', settings)}",
        )


def _explain_unused_binding(name: BindingName, evaluator: Evaluator) -> str:
    problem = f"{name} has no effect with these gin files"
    if not name.parameter:
        macros = list_shipped_macros() | set(map(str, evaluator.macros))
        if str(name) in macros:
            return f"{problem}; remove it, or choose others."
        return f"{name} is not a macro. {suggest_name(str(name), macros)}"
    calls = [
        (call.scope, call.selector.rpartition(".")[2], call.result) for call in evaluator.calls
    ]
    optimizers = {
        selector
        for scope, selector, result in calls
        if scope == name.scope and isinstance(result, Optimizer)
    }
    target = find_configurable(name.selector)
    is_optimizer = isinstance(target, type) and issubclass(target, Optimizer)
    if is_optimizer and optimizers and name.selector not in optimizers:
        return (
            f"{problem}. That phase trains with {min(optimizers)}; set that instead, or choose "
            "another optimizer as docs/reference.md describes."
        )
    alternatives = [
        str(name._replace(scope=scope)) for scope, selector, _ in calls if selector == name.selector
    ]
    if alternatives:
        return f"{problem}. {suggest_name(str(name), alternatives)}"
    return f"{problem}. Nothing here uses {name.selector}; remove it."


def _find_inactive_bindings(recipe: Recipe, evaluator: Evaluator) -> dict[BindingName, str]:
    """Return the reason for each binding whose uses are all in inactive parts of the recipe."""
    reasons = find_inactive_settings(recipe)
    uses = [(use.binding, reasons.get((id(use.result), use.parameter))) for use in evaluator.uses]
    active_names = {name for name, reason in uses if not reason}
    return {name: reason for name, reason in uses if reason and name not in active_names}


def _check_file_effect(
    path: Path,
    sections: Sequence[GinSection],
    used_names: set[BindingName],
    inactive: dict[BindingName, str],
) -> None:
    """Reject a file without effect. One that serves several methods may be partly inactive."""
    user_names = _list_names(section for section in sections if not section.is_shipped)
    names = user_names or _list_names(sections)
    require(
        not names or not used_names.isdisjoint(names),
        f"{path.name} has no effect with these gin files; remove it, or choose another method.",
    )
    inactive_names = [name for name in names if name in inactive]
    # A run's config.gin binds the root itself, and lists every setting.
    if not inactive_names or _ROOT_BINDING in names:
        return
    message = "{}: {} has no effect, since {}".format(
        path.name, ", ".join(map(str, inactive_names)), inactive[inactive_names[0]]
    )
    if used_names.intersection(names) <= inactive.keys():
        raise InactiveSettingError(f"{message}; remove it.")
    if user_names:
        logger.warning("%s.", message)
