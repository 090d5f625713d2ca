"""Evaluates gin bindings with gin's parser, but without gin's process-wide configuration."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gin
from gin import config_parser

from soda_jax.config.fields import get_setting_fields
from soda_jax.config.recipe import Recipe
from soda_jax.config.registry import find_class, format_import_remedy, list_classes
from soda_jax.errors import SodaError, require, suggest_name


@dataclasses.dataclass(frozen=True)
class Setup:
    """The root of a method's gin file."""

    recipe: Recipe | None = None
    mesh: dict[str, int] | None = None


class BindingName(NamedTuple):
    """The left side of a binding. A macro has no parameter."""

    scope: str
    selector: str
    parameter: str = ""

    def __str__(self) -> str:
        name = f"{self.selector}.{self.parameter}" if self.parameter else self.selector
        return f"{self.scope}/{name}" if self.scope else name

    def without_module(self) -> BindingName:
        return self._replace(selector=self.selector.rpartition(".")[2])


@dataclasses.dataclass(frozen=True)
class Reference:
    scoped_selector: str
    is_called: bool = True

    def __repr__(self) -> str:
        return f"@{self.scoped_selector}{'()' * self.is_called}"


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class ParsedText(NamedTuple):
    bindings: dict[BindingName, Any]
    imports: list[str]


def parse_gin_text(text: str) -> ParsedText:
    parsed = ParsedText({}, [])
    for statement in config_parser.ConfigParser(text, _Delegate()):
        if isinstance(statement, config_parser.BindingStatement):
            name = BindingName(statement.scope, statement.selector, statement.arg_name)
            parsed.bindings[name] = statement.value
        elif isinstance(statement, config_parser.ImportStatement):
            parsed.imports.append(statement.module)
    return parsed


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        importlib.import_module(name)


def find_configurable(selector: str) -> Callable[..., Any]:
    """Look in the class registry, and then among the user's other gin configurables."""
    module, _, name = selector.rpartition(".")
    if name == Setup.__name__:
        return Setup
    if cls := find_class(name, module or None):
        return cls
    try:
        return gin.get_configurable(selector)
    except ValueError:
        names = (cls.__name__ for cls in list_classes())
        remedy = format_import_remedy(name, module) if module else suggest_name(name, names)
        raise SodaError(f"{name} is not a configurable. {remedy}") from None


def list_parameters(configurable: Callable[..., Any]) -> list[str]:
    if dataclasses.is_dataclass(configurable):
        return [field.name for field in get_setting_fields(configurable)]
    return list(inspect.signature(configurable).parameters)


class Use(NamedTuple):
    """One binding's contribution to one argument of one call."""

    binding: BindingName
    result: Any
    parameter: str


class Call(NamedTuple):
    scope: str
    selector: str
    result: Any
    arguments: dict[str, Any]
    """The unevaluated values of the bound parameters."""


class Evaluator:
    """Calls configurables by gin's scoping rules, and records where each binding went."""

    def __init__(self, bindings: Mapping[BindingName, Any]):
        self._bindings = {name.without_module(): value for name, value in bindings.items()}
        self.calls: list[Call] = []
        self.uses: list[Use] = []
        self.macros: dict[BindingName, Any] = {}

    def call_configurable(self, selector: str, scope: str = "") -> Any:
        configurable, class_name = find_configurable(selector), selector.rpartition(".")[2]
        scopes = scope.split("/") if scope else []
        sources = {  # The binding with the longest prefix of the scope wins.
            name.parameter: name
            for length in range(len(scopes) + 1)
            for name in self._bindings
            if name.parameter and name[:2] == ("/".join(scopes[:length]), class_name)
        }
        arguments = {parameter: self._bindings[name] for parameter, name in sources.items()}
        used_names = {parameter: [name] for parameter, name in sources.items()}
        result = configurable(
            **{
                parameter: self._evaluate_value(value, scope, used_names[parameter])
                for parameter, value in arguments.items()
            }
        )
        self.calls.append(Call(scope, selector, result, arguments))
        self.uses += [Use(name, result, key) for key, names in used_names.items() for name in names]
        return result

    def _evaluate_value(self, value: Any, scope: str, used_names: list[BindingName]) -> Any:
        match value:
            case Macro():
                macro_scope, _, macro_name = value.name.rpartition("/")
                name = BindingName(macro_scope, macro_name)
                require(name in self._bindings, f"The macro {name} has no value; give it one.")
                used_names.append(name)
                self.macros[name] = self._bindings[name]
                return self._evaluate_value(self._bindings[name], value.name, used_names)
            case Reference():
                reference_scope, _, selector = value.scoped_selector.rpartition("/")
                if not value.is_called:
                    return find_configurable(selector)
                return self.call_configurable(selector, reference_scope or scope)
            case tuple() | list():
                return type(value)(self._evaluate_value(x, scope, used_names) for x in value)
            case dict():
                return {key: self._evaluate_value(x, scope, used_names) for key, x in value.items()}
        return value
