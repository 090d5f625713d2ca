"""The stage of training that fits the scorers' tables."""

import dataclasses

import numpy as np

from soda_jax.data.dataset import Dataset
from soda_jax.data.events import TIME
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.retrieval.rescoring import Rescorer, fit_data_tables, fit_scorer_tables
from soda_jax.retrieval.scorers import Scorer, ScorerFitInputs, Tables
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import ItemTables
from soda_jax.runs.model_files import load_data_scorer_tables, save_data_scorer_tables
from soda_jax.runtime.allocator import release_memory
from soda_jax.runtime.mesh import Mesh
from soda_jax.training.validation import Recount


@dataclasses.dataclass(frozen=True)
class ScorerFitter:
    """Refits only the scorers that read the model, since validation calls it repeatedly."""

    scorers: tuple[Scorer, ...]
    inputs: ScorerFitInputs
    data_tables: Tables

    def fit_rescorer(self, model: Weights[SequenceModel], catalogue: Catalogue) -> Rescorer | None:
        """Return a rescorer with the prior weights, or None if there are no scorers."""
        if not self.scorers:
            return None
        inputs = self.inputs._replace(model=model, catalogue=catalogue)
        tables = fit_scorer_tables(
            (scorer for scorer in self.scorers if scorer.reads_model), inputs
        )
        return Rescorer.from_priors(self.scorers, self.data_tables | tables)

    def fit_recount(self, dataset: Dataset, held_out: HeldOutSet) -> Recount | None:
        """Count the events before the median validation target, if the split is by time."""
        if dataset.protocol != "time" or not self.data_tables:
            return None
        times = held_out.histories.request_times
        assert times is not None
        if (median_time := np.quantile(times, 0.5, method="higher")) == times.min():
            return None
        log = dataset.get_known_events("test")
        inputs = self.inputs._replace(
            training=log.select_events(log.get_column(TIME) < median_time)
        )
        return Recount(fit_data_tables(self.scorers, inputs), np.flatnonzero(times >= median_time))


def create_scorer_fitter(
    directory: RunDirectory,
    dataset: Dataset,
    scorers: tuple[Scorer, ...],
    tables: ItemTables,
    mesh: Mesh,
    is_resuming: bool,
) -> ScorerFitter:
    """Fit and store the tables of the scorers that do not read the model."""
    content = tables.vectors.content if tables.vectors else None
    inputs = ScorerFitInputs(dataset.training, len(dataset.item_ids), content, mesh)
    if not scorers:
        return ScorerFitter(scorers, inputs, {})

    def save_tables() -> None:
        if not is_resuming or load_data_scorer_tables(directory) is None:
            save_data_scorer_tables(directory, fit_data_tables(scorers, inputs))

    directory.write_on_leader(save_tables)
    release_memory()
    return ScorerFitter(scorers, inputs, load_data_scorer_tables(directory) or {})
