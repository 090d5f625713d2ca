"""Parsers of structured flag values, and readers of the files that flags name."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from soda_jax.errors import SodaError, require
lazy from soda_jax.inference.history import History, HistoryLike

_EXAMPLE_LINE = '{"user": "u", "history": ["a", "b"]}'
_OPTIONAL_KEYS = "times", "time", "event_types", "ratings", "is_target"


def parse_mesh_axes(entries: list[str] | None) -> dict[str, int] | None:
    """Parse the value of `--mesh`.

    >>> parse_mesh_axes(["fsdp=-1", "tensor=2"])
    {'fsdp': -1, 'tensor': 2}
    """
    axis_sizes = {}
    for entry in entries or ():
        if not (match := re.fullmatch(r"(\w+)=(-?\d+)", entry)):
            raise SodaError(
                f"--mesh has the invalid entry {entry!r}; "
                "expected AXIS=SIZE, as in fsdp=-1,tensor=2."
            )
        axis_sizes[match[1]] = int(match[2])
    return axis_sizes or None


def split_directories(value: str | None) -> list[str] | None:
    """Split a flag's value at commas, unless it is the name of one existing directory."""
    if value is None:
        return None
    return [value] if Path(value).is_dir() else value.split(",")


def read_item_ids(entries: list[str] | None) -> list[str]:
    """Return the ids of a list flag or, if its value is `@FILE`, the lines of that file."""
    if not entries or len(entries) > 1 or not entries[0].startswith("@"):
        return entries or []
    file = entries[0].removeprefix("@")
    try:
        lines = Path(file).read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise SodaError(f"{file} is not UTF-8; save it as UTF-8, with one id per line.") from None
    return [line.strip() for line in lines if line.strip()]


def read_histories(
    path: Path, validate_history: Callable[[str, HistoryLike], object]
) -> Iterator[tuple[str, HistoryLike]]:
    """Validate every line of a JSON Lines file, then yield its `(user, history)` pairs.

    The second pass reads a temporary copy, so `path` may be a pipe.
    """
    with tempfile.TemporaryFile() as temporary_file:
        with path.open("rb") as lines:
            for line_index, line in enumerate(lines):
                if line.strip():
                    validate_history(*_parse_history(line, f"Line {line_index + 1} of {path}"))
                    temporary_file.write(line)
        require(temporary_file.tell(), f"{path} has no histories; write one per line.")
        temporary_file.seek(0)
        yield from (_parse_history(line, str(path)) for line in temporary_file)


def _parse_history(line: bytes, location: str) -> tuple[str, HistoryLike]:
    """Parse one line, whose ids may be JSON strings or integers. Columns are validated later."""
    try:
        record = json.loads(line)
        user, history = record["user"], record["history"]
        if isinstance(history, list) and {type(user), *map(type, history)} <= {str, int}:
            item_ids = list(map(str, history))
            if record.keys().isdisjoint(_OPTIONAL_KEYS):
                return str(user), item_ids
            return str(user), History(item_ids, *map(record.get, _OPTIONAL_KEYS))
    except ValueError, KeyError, TypeError, RecursionError:
        pass
    raise SodaError(f"{location} does not have the format {_EXAMPLE_LINE}; fix or remove it.")
