"""Writes the report: one self-contained HTML file, or its accuracy tables."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from soda_jax.errors import require
from soda_jax.evaluation.tables import (
    OutputFile,
    create_table_writer,
    format_baseline_settings,
    is_table_path,
)
from soda_jax.io.filesystem import PathLike
from soda_jax.report import plots
from soda_jax.report.contents import LogContents, collect_contents, iterate_table_rows
from soda_jax.runs.located_runs import Paths, list_paths, locate_runs
from soda_jax.workflows.compare import check_targets

_SIGNATURE = "<!doctype html>\n<!-- soda-jax report -->"
_PAGE_SUFFIXES = ".html", ".htm", ""


def write_report(
    runs: Paths, out: PathLike, split: str = "test", data: Paths | None = None
) -> None:
    """Write a page that describes runs and scores them beside baselines, with one part per log.

    Datasets are one log if they have the same users, event sequences and split. A run whose
    dataset is missing or has too few targets is described, but not scored.

    Args:
        runs: One or more run directories.
        out: A local `.html` file; or a `.csv` or `.tex` file, for only the accuracy tables. An
            existing file is replaced only if soda-jax wrote it.
        split: "valid" or "test".
        data: The directories of datasets that have moved since training, in any order.

    Raises:
        SodaError: If a run is unfinished, corrupt or a refit, an argument is invalid, or a table
            needs a dataset that is missing or has too few targets.
    """
    if is_table_path(out):
        write_table = create_table_writer(out)
        located_runs = locate_runs(list_paths(runs), split, data)
        check_targets(located_runs, split)
        logs = collect_contents(located_runs, split)
        write_table([row for log in logs for row in iterate_table_rows(log)])
        return
    require(
        Path(out).suffix.lower() in _PAGE_SUFFIXES,
        f"`out` is {out}; give a file that ends in .html, .csv or .tex.",
    )
    file = OutputFile(out, "report", _SIGNATURE)
    file.check_writable()
    logs = collect_contents(locate_runs(list_paths(runs), split, data), split)
    file.write_text(render_page(logs))


def render_page(logs: Sequence[LogContents]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters["format_count"] = "{:,}".format
    environment.filters["format_settings"] = format_baseline_settings
    parts = [
        environment.get_template("log.html").render(
            **log._asdict(),
            plots=plots,
            styles=plots.get_series_styles(len(log.runs)),
            id_suffix=f"-{index + 1}" if len(logs) > 1 else "",
        )
        for index, log in enumerate(logs)
    ]
    return environment.get_template("page.html").render(logs=logs, parts=parts)
