"""Exports accuracy tables as CSV or LaTeX, and writes result files without losing other files."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from soda_jax.errors import require
from soda_jax.io.filesystem import PathLike, write_atomically
from soda_jax.io.object_store import is_remote

_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_LATEX_METRICS = "recall@", "ndcg@"
"""Those that papers report. All metrics would not fit on a page."""
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be arguments of the preceding `\\`.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",  # `\textquotedbl` is an error in the default font encoding.
    }
)


class TableRow(NamedTuple):
    """One metric of one method on one log. The fields are the CSV columns, in order."""

    log: str
    method: str
    metric: str
    mean: float
    margin_over_users: float | None
    margin_over_seeds: float | None
    base: str | None
    """The method that `difference` subtracts; None in that method's rows."""
    difference: float | None
    difference_margin_over_users: float | None
    difference_margin_over_seeds: float | None
    p_over_users: float | None
    p_over_seeds: float | None
    split: str
    exclude_seen: bool
    seeds: int | None
    """The run count; None for a baseline."""
    users: int
    """The users of the scored targets."""
    held_out_users: int
    training_fraction: float
    """Of the training split's users. It is below 1 for a baseline fitted on a sample."""
    data: str
    runs: str
    protocol: str
    targets: int
    """The scored targets, which are a random sample if fewer than `held_out_targets`."""
    held_out_targets: int


class OutputFile(NamedTuple):
    """A file that is replaced only if it starts with `signature`, as those that we write do."""

    out: PathLike
    kind: str
    signature: str
    other_signatures: tuple[str, ...] = ()
    """They also mark a file as ours."""

    def check_writable(self) -> None:
        require(not is_remote(self.out), f"{self.out} is not local; give `out` a local file.")
        path = Path(self.out).resolve()
        signatures = tuple(text.encode() for text in (self.signature, *self.other_signatures))
        if path.exists():
            message = (
                f"{self.out} exists and is not a {self.kind} from soda-jax; "
                "choose another `out` or delete it."
            )
            require(path.is_file(), message)
            with path.open("rb") as file:
                require(file.read(max(map(len, signatures))).startswith(signatures), message)
        directory = next(parent for parent in path.parents if parent.exists())
        require(
            directory.is_dir() and os.access(directory, os.W_OK | os.X_OK),
            f"{directory} is not a writable directory; choose another `out`.",
        )

    def write_text(self, text: str) -> None:
        """Write the signature and then `text`, atomically."""
        with write_atomically(Path(self.out)) as temporary_path:
            # A path in `text` need not be valid Unicode.
            temporary_path.write_bytes((self.signature + text).encode(errors="replace"))
            self.check_writable()  # Scoring may have taken minutes since the first check.


def _format_csv(rows: Iterable[Sequence[Any]]) -> str:
    def escape_formula(value: Any) -> Any:
        is_formula = isinstance(value, str) and _FORMULA_START.prefixmatch(value)
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    writer.writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_latex(text: str) -> str:
    r"""Return LaTeX that prints `text`, on one line.

    >>> print(_escape_latex("a_b--50%\n"), end="|")
    a\_b-{}-50\% |
    """
    printable = "".join(character if character.isprintable() else " " for character in text)
    # Repeated characters would form ligatures, such as a dash.
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable.translate(_LATEX_ESCAPES))


def _list_distinct(rows: Iterable[TableRow], field: str) -> list[Any]:
    return list(dict.fromkeys(getattr(row, field) for row in rows))


def _describe_exclusion(exclude_seen: bool) -> str:
    return "excluded" if exclude_seen else "ranked"


def _format_protocol(rows: Sequence[TableRow]) -> str:
    exclusions = " and ".join(map(_describe_exclusion, _list_distinct(rows, "exclude_seen")))
    sentences = [f"Protocol: {rows[0].split} split, full ranking, seen items {exclusions}"]
    for log in _list_distinct(rows, "log"):
        log_rows = [row for row in rows if row.log == log]
        first = log_rows[0]
        targets = f"{first.targets} targets"
        if first.targets < first.held_out_targets:
            targets = f"a random {first.targets} of {first.held_out_targets} targets"
        seeds = dict.fromkeys(f"{row.method} {row.seeds}" for row in log_rows if row.seeds)
        sentence = (
            f"{log} ({first.data}): split by {first.protocol}, {targets} of {first.users} users; "
            f"seed counts: {', '.join(seeds)}"
        )
        if (fraction := min(row.training_fraction for row in log_rows)) < 1:
            sentence += f"; baselines fitted on a random {100 * fraction:.3g} percent of users"
        sentences.append(sentence)
    return f"% {_escape_latex('. '.join(sentences))}."


def _join_cells(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_latex_body(rows: Sequence[TableRow], columns: Sequence[tuple[str, str]]) -> list[str]:
    """Return one line per method. Means that round to a column's maximum are bold."""
    means = {(row.method, (row.log, row.metric)): round(row.mean, 4) for row in rows}
    maxima = {
        column: max(mean for key, mean in means.items() if key[1] == column) for column in columns
    }

    def format_cell(method: str, column: tuple[str, str]) -> str:
        if (mean := means.get((method, column))) is None:
            return "--"
        return rf"\textbf{{{mean:.4f}}}" if mean == maxima[column] else f"{mean:.4f}"

    baselines_last = sorted(rows, key=lambda row: row.seeds is None)
    return [
        _join_cells([_escape_latex(method), *(format_cell(method, column) for column in columns)])
        for method in _list_distinct(baselines_last, "method")
    ]


def _format_latex(rows: Sequence[TableRow]) -> str:
    rows = [row for row in rows if row.metric.startswith(_LATEX_METRICS)]
    logs, metrics = _list_distinct(rows, "log"), _list_distinct(rows, "metric")
    columns, width = [(log, metric) for log in logs for metric in metrics], len(metrics)
    log_headers = (rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(log)}}}" for log in logs)
    starts = range(2, len(columns) + 2, width)
    lines = [
        _format_protocol(rows),
        rf"\begin{{tabular}}{{l{'r' * len(columns)}}}",
        r"\toprule",
        _join_cells(["", *log_headers]),
        " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in starts),
        _join_cells(["Method", *(abbreviate_metric(metric) for _, metric in columns)]),
    ]
    exclusions = _list_distinct(rows, "exclude_seen")
    for exclude_seen in exclusions:
        lines.append(r"\midrule")
        if len(exclusions) > 1:
            heading = rf"\emph{{Seen items {_describe_exclusion(exclude_seen)}}}"
            lines.append(_join_cells([rf"\multicolumn{{{len(columns) + 1}}}{{l}}{{{heading}}}"]))
        block = [row for row in rows if row.exclude_seen == exclude_seen]
        lines += _format_latex_body(block, columns)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def abbreviate_metric(metric: str) -> str:
    """Return the usual column header of a metric.

    >>> abbreviate_metric("ndcg@10"), abbreviate_metric("mrr@5")
    ('N@10', 'MRR@5')
    """
    name, cutoff = metric.split("@")
    return f"{(name if name == 'mrr' else name[0]).upper()}@{cutoff}"


def describe_protocol(results: Mapping[str, Any]) -> str:
    """Name the protocol and the size of a table of results.

    >>> describe_protocol({"split": "test", "protocol": "time", "targets": 1200, "users": 30})
    'test split by time, 1,200 targets of 30 users'
    """
    return "{split} split by {protocol}, {targets:,} targets of {users:,} users".format(**results)


def format_ranker_name(name: str) -> str:
    return {"item_knn": "Item-kNN", "ease": "EASE"}.get(name, name.replace("_", " ").capitalize())


def format_baseline_settings(settings: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={value:.4g}" for name, value in settings.items()) or "no decay"


class _TableFormat(NamedTuple):
    signature: str
    format_rows: Callable[[Sequence[TableRow]], str]
    other_signatures: tuple[str, ...] = ()


_FORMATS = {
    # CSV has no comments, so its header is its signature. Columns are only ever appended, so a
    # header that ends at `runs` is ours too.
    ".csv": _TableFormat(
        _format_csv([TableRow._fields]),
        _format_csv,
        (_format_csv([TableRow._fields[: TableRow._fields.index("runs") + 1]]),),
    ),
    ".tex": _TableFormat("% soda-jax table. It needs \\usepackage{booktabs}.\n", _format_latex),
}


def is_table_path(out: PathLike) -> bool:
    return Path(out).suffix.lower() in _FORMATS


def create_table_writer(out: PathLike) -> Callable[[Sequence[TableRow]], None]:
    """Check the suffix and the destination now, and return a function that writes the rows."""
    require(is_table_path(out), f"`out` is {out}; give a file that ends in .csv or .tex.")
    signature, format_rows, other_signatures = _FORMATS[Path(out).suffix.lower()]
    file = OutputFile(out, "table", signature, other_signatures)
    file.check_writable()
    return lambda rows: file.write_text(format_rows(rows))
