"""Finds gin files, and parses them with their includes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from soda_jax.config.gin_bindings import ParsedText, parse_gin_text
from soda_jax.errors import SodaError, suggest_name

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has the files inside the package; a checkout, next to it.
SHIPPED_DIRECTORY = next(
    parent / "gin_configs"
    for parent in (_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent)
    if (parent / "gin_configs").is_dir()
)
_INCLUDE = re.compile(r"""^[ \t]*include[ \t]+['"](.+?)['"].*$""", re.MULTILINE)


class GinSection(NamedTuple):
    """The statements of one file between two of its includes."""

    parsed: ParsedText
    is_shipped: bool


def find_gin_file(name: str, including_file: Path | None = None) -> Path:
    directory = including_file.parent if including_file else Path()
    shipped = SHIPPED_DIRECTORY / name, SHIPPED_DIRECTORY / f"{name}.gin"
    for path in (directory / name, Path(name), *shipped):
        if path.is_file() and path.resolve() != including_file:
            return path.resolve()
    names = [str(path.relative_to(SHIPPED_DIRECTORY)) for path in SHIPPED_DIRECTORY.rglob("*.gin")]
    raise SodaError(f"There is no gin file {name}. {suggest_name(name, names)}")


def read_gin_file(path: Path) -> Iterator[GinSection]:
    """Follow includes here, since gin would let the working directory shadow a shipped file."""
    for index, text in enumerate(_INCLUDE.split(path.read_text("utf-8-sig"))):
        if index % 2:
            yield from read_gin_file(find_gin_file(text, path))
        else:
            yield GinSection(parse_gin_text(text), SHIPPED_DIRECTORY in path.parents)


def list_shipped_macros() -> set[str]:
    return {
        str(name)
        for path in SHIPPED_DIRECTORY.rglob("*.gin")
        for name in parse_gin_text(path.read_text()).bindings
        if not name.parameter
    }
