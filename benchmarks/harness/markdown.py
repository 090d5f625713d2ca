"""Formats Markdown tables, and replaces them between markers in a page."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from soda_jax.errors import require
from soda_jax.io.filesystem import write_atomically


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_table(headings: Sequence[str], rows: Iterable[Iterable[str]] = ()) -> str:
    return "\n".join(map(format_row, (headings, ["---"] * len(headings), *rows)))


def format_mean(mean: float, margin: float | None, signed: bool = False) -> str:
    return format(mean, "+.4f" if signed else ".4f") + (f" ± {margin:.4f}" if margin else "")


def replace_blocks(page: Path, blocks: Mapping[str, str]) -> None:
    """Replace the text between `<!-- begin NAME -->` and `<!-- end NAME -->`, and nothing else.

    Raises:
        SodaError: If a name does not have exactly one pair of markers. The page is unchanged.
    """
    text = page.read_text("utf-8")
    for name, block in blocks.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        match = re.search(f"{re.escape(begin)}(.*){re.escape(end)}", text, re.DOTALL)
        require(
            match and text.count(begin) == text.count(end) == 1,
            f"{page} must have {begin} and then {end} exactly once; restore the markers.",
        )
        assert match
        text = f"{text[: match.start(1)]}\n\n{block}\n\n{text[match.end(1) :]}"
    with write_atomically(page) as temporary_path:
        temporary_path.write_text(text, "utf-8")
