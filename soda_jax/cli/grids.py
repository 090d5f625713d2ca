"""Parsing of `sweep --grid`."""

import ast
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from soda_jax.config.gin_files import SHIPPED_DIRECTORY
from soda_jax.errors import SodaError, require, suggest_name
from soda_jax.workflows.optuna_search import Range

_BOUND_PATTERN = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_RANGE_PATTERN = re.compile(rf"{_BOUND_PATTERN}\s*\.\.\s*{_BOUND_PATTERN}", re.IGNORECASE)


def _read_grid_lines(argument: str) -> list[str]:
    """Return `argument` itself if it is NAME=VALUES, or else the lines of the file it names."""
    if "=" in argument:
        return [argument]
    for path in (Path(argument), SHIPPED_DIRECTORY / "grids" / f"{argument}.txt"):
        if path.is_file():
            lines = path.read_text("utf-8-sig", "replace").splitlines()
            return [text for line in lines if (text := line.partition("#")[0].strip())]
    shipped_names = (path.stem for path in (SHIPPED_DIRECTORY / "grids").glob("*.txt"))
    raise SodaError(
        f"--grid {argument} is neither NAME=VALUE,VALUE nor a file of such lines. "
        f"{suggest_name(argument, shipped_names)}"
    )


def _parse_values(name: str, text: str) -> Range | list[str]:
    """Parse a range or a list of distinct values.

    >>> [_parse_values("A", text) for text in ("1e-3..1", "(64, 32), ()", "random, lsh")]
    [Range(low=0.001, high=1), ['(64, 32)', '()'], ['random', 'lsh']]
    """
    if match := _RANGE_PATTERN.fullmatch(text):
        low, high = (int(bound) if bound.isdigit() else float(bound) for bound in match.groups())
        require(low < high, f"The range {name}={text} is empty; expected LOW..HIGH, LOW < HIGH.")
        return Range(low, high)
    values = [value.strip() for value in text.split(",")]
    with contextlib.suppress(ValueError, SyntaxError):
        values = [repr(value) for value in ast.literal_eval(f"[{text}]")]
    require(values and all(values), f"--grid {name} lacks a value; write NAME=VALUE,VALUE.")
    return list(dict.fromkeys(values))


def read_search_space(arguments: Sequence[str]) -> dict[str, Range | list[str]]:
    space: dict[str, Range | list[str]] = {}
    for line in (line for argument in arguments for line in _read_grid_lines(argument)):
        name, _, text = (part.strip() for part in line.partition("="))
        require(name not in space, f"--grid sets {name} twice; list all its values in one entry.")
        require(
            name != "SEED", "--grid cannot set SEED: a sweep averages over seeds; use --seeds N."
        )
        space[name] = _parse_values(name, text)
    return space
