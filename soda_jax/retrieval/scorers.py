"""The protocol of a scorer, which proposes candidates and computes features to rank them by."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from soda_jax.data.sequences import Sequences
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.runtime.mesh import Mesh

type Tables = dict[str, Any]
type Features = dict[str, Float[Array, "user candidate"]]

RECENCY_WEIGHTS = 0.65 ** np.arange(8, dtype=np.float32)
"""Of the items of `Query.recent`."""


class ScorerFitInputs(NamedTuple):
    """What a scorer may be fitted on. It contains no held-out event."""

    training: Sequences
    item_count: int
    content: Float[np.ndarray, "item dim"] | None
    """The item vectors before any smoothing; None in a run without vectors."""
    mesh: Mesh
    model: Weights[SequenceModel] | None = None
    """None unless the scorer `reads_model`, as is `catalogue`."""
    catalogue: Catalogue | None = None


class Query(NamedTuple):
    """A batch of users, after beam search."""

    model: SequenceModel
    context: Any
    """The result of `Backbone.encode_history`."""
    catalogue: Catalogue
    history: Int[Array, "user slot"]
    """Untruncated, newest first, padded with -1."""
    beam: Int[Array, "user beam"]
    log_p: Float[Array, "user beam"]
    columns: dict[str, Shaped[Array, "user slot"]]
    """Of the events in `history`: their `age` in seconds at the request, NaN if unknown; their
    `basket`, counted back from 0; and the `type`, `rating` and `is_target` of `Batch.columns`."""
    times: Float[Array, " user"]
    """Of the requests, as `Batch.times`."""

    @property
    def recent(self) -> Int[Array, "user recent"]:
        return self.history[:, : len(RECENCY_WEIGHTS)]


@dataclasses.dataclass(frozen=True)
class Scorer:
    """An element of `Recipe.scorers`. Subclass it as a frozen dataclass with `priors` and
    `features`, and with `fit` and `propose` as needed.

    Attributes:
        priors: The prior mean of each feature's weight, used by the L2 penalty when weights are
            fitted on the validation split. Features should have a standard deviation near 1.
        reads_model: Whether `fit` reads the model. If not, it is called once instead of at every
            validation.
        needs: What the run has to build for the scorer: any of "item_head" and "vectors". With
            "times", it is left out of a run whose data gives the models no times.
    """

    priors: ClassVar[dict[str, float]] = {}
    reads_model: ClassVar[bool] = True
    needs: ClassVar[tuple[str, ...]] = ()

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        """Compute tables on the host.

        Args:
            inputs: The training split, the item vectors and the model.

        Returns:
            Arrays by name, which the run stores and passes to `propose` and `features`.
        """
        return {}

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        """Propose candidates in addition to the beam's, under `jax.jit`.

        Args:
            tables: The result of `fit`.
            query: The users and their beams.

        Returns:
            Item indices, padded with -1. Duplicates and excluded items are removed afterwards.
        """
        return query.beam[:, :0]

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        """Compute the candidates' features, under `jax.jit`.

        Args:
            tables: The result of `fit`.
            query: The users and their beams.
            items: The candidates, starting with the beam results in beam order. -1 is padding,
                whose feature values are masked.

        Returns:
            One `[user, candidate]` array for each key of `priors`.
        """
        raise NotImplementedError
