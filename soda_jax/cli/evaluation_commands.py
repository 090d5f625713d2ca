"""The command that scores a run."""

import logging
from typing import Any

from soda_jax.cli import printing
from soda_jax.cli.arguments import parse_mesh_axes
from soda_jax.cli.startup import initialize_jax
from soda_jax.errors import require
lazy from soda_jax.evaluation.evaluate import evaluate
lazy from soda_jax.evaluation.predictions import write_histories as write_target_histories
lazy from soda_jax.inference.recommender import Recommender
lazy from soda_jax.runtime.cluster import run_on_leader

_logger = logging.getLogger(__name__)


def run_evaluate(
    run: str,
    split: str,
    data: str | None,
    mesh: list[str] | None,
    json: bool,
    predictions: str | None,
    write_histories: str | None,
    **search_flags: Any,
) -> None:
    require(
        predictions is None or write_histories is None,
        "--write_histories only writes the histories; pass --predictions in a later command.",
    )
    initialize_jax(multi_host=True)
    if write_histories is not None:
        count = run_on_leader(lambda: write_target_histories(run, write_histories, split, data))
        _logger.info(f"Wrote the histories of {count:,} {split} targets to {write_histories}.")
        return
    recommender = Recommender.load_as_trained(run, parse_mesh_axes(mesh))
    results = evaluate(recommender, split, data, predictions=predictions, **search_flags)
    printing.print_results(results, json, printing.print_metrics)
