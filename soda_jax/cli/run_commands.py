"""The commands that describe, convert or export a trained run."""

import logging

from soda_jax.cli.arguments import split_directories
from soda_jax.cli.startup import initialize_jax
lazy from soda_jax.report.page import write_report
lazy from soda_jax.workflows.convert import convert_checkpoint
lazy from soda_jax.workflows.export import export

_logger = logging.getLogger(__name__)


def run_report(run: str, out: str, split: str, data: str | None) -> None:
    initialize_jax()
    write_report(split_directories(run) or [], out, split, split_directories(data))
    print(f"Wrote {out}.")


def run_convert(source: str, out: str) -> None:
    convert_checkpoint(source, out)
    _logger.info("Wrote %s.", out)


def run_export(run: str, out: str, k: int, exclude_seen: bool | None) -> None:
    initialize_jax()
    manifest = export(run, out, k, exclude_seen)
    _logger.info("Wrote %s. Its function takes %s.", out, ", ".join(manifest["inputs"]))
