"""From a log to a recommender, in one call."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from soda_jax.config.gin_loader import load_recipe
from soda_jax.config.recipe import Recipe
from soda_jax.errors import DataConflictError, SodaError
from soda_jax.inference.recommender import Recommender
from soda_jax.io.filesystem import PathLike, is_empty_or_missing
from soda_jax.io.object_store import is_remote
from soda_jax.runtime.cluster import run_on_leader
from soda_jax.workflows.train import train
lazy from soda_jax.data.readers.prepare import prepare  # A host that only trains needs no DuckDB.


def get_default_data_directory(run: PathLike) -> str:
    """Return the directory next to `run` that holds its prepared data.

    >>> get_default_data_directory("gs://bucket/run/"), get_default_data_directory("runs/mine")
    ('gs://bucket/run-data', 'runs/mine-data')
    """
    if is_remote(run):
        return f"{str(run).rstrip('/')}-data"
    return f"{Path(run).resolve() if Path(run).name in ('', '..') else Path(run)}-data"


@contextlib.contextmanager
def wrap_data_conflict(run: PathLike) -> Iterator[None]:
    """Reword `Dataset.save`'s rejection of the data directory of `run`.

    Here `out` names the run and not that directory, and runs need the data that is in it.
    """
    data = get_default_data_directory(run)
    try:
        yield
    except DataConflictError:
        raise SodaError(
            f"{data} holds other data, which {run} or another run may need to resume, evaluate "
            f"and report; keep it, and choose another `out`, such as {_find_unused_run(data)}."
        ) from None


def _find_unused_run(data: str) -> str:
    """Return the first of `RUN-2`, `RUN-3`, ... that is unused, as is its data directory."""
    runs = (f"{data.removesuffix('-data')}-{number}" for number in itertools.count(2))
    return next(
        run
        for run in runs
        if is_remote(run) or all(map(is_empty_or_missing, (Path(run), Path(f"{run}-data"))))
    )


def fit(
    interactions: Any,
    items: Any = None,
    *,
    out: PathLike,
    recipe: Recipe | None = None,
    refit: bool | None = None,
    mesh_axes: Mapping[str, int] | None = None,
    **prepare_arguments: Any,
) -> Recommender:
    """Prepare the data in `{out}-data`, train or resume the run `out`, and load it.

    Args:
        interactions: The log: a file, or a pandas, Polars or Arrow table.
        items: The catalogue, in the same forms.
        out: The run directory, local or `gs://`.
        recipe: The training configuration; by default, `default.gin`.
        refit: Whether to learn from all events afterwards, for recommending; by default, as
            `recipe` specifies.
        mesh_axes: Axis sizes, such as `{"fsdp": -1}`, instead of `recipe.mesh`.
        **prepare_arguments: Further arguments of `prepare`.

    Returns:
        The trained run.

    Raises:
        SodaError: As `prepare` and `train` do, or if `{out}-data` holds other data.
    """
    data, recipe = get_default_data_directory(out), recipe or load_recipe()

    def prepare_data() -> None:
        dataset = prepare(interactions, items, **prepare_arguments)
        with wrap_data_conflict(out):
            dataset.save(data)

    run_on_leader(prepare_data)
    train(data, out, recipe, mesh_axes, refit)
    return Recommender(out, mesh_axes=mesh_axes or recipe.mesh)
