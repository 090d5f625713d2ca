"""Scorers that read only the log and the item vectors. None takes longer in a larger catalogue."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from soda_jax.data.transitions import compute_transition_scores
from soda_jax.embeddings.cooccurrence import smooth_item_vectors
from soda_jax.errors import require_positive
from soda_jax.io.blocks import map_rows
from soda_jax.kernels.matching import reduce_matches
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import normalize_l2, reduce_row_sum
from soda_jax.retrieval.scorers import (
    RECENCY_WEIGHTS,
    Features,
    Query,
    Scorer,
    ScorerFitInputs,
    Tables,
)
from soda_jax.retrieval.sparse_rows import gather_sparse_rows, store_sparse_rows

_REPEAT_WINDOW, _REPEAT_DECAY = 128, 0.98
_RESEMBLANCE_WINDOW = 16


def find_most_repeated_items(
    history: Int[Array, "user slot"], decay: float, k: int
) -> Int[Array, "user k"]:
    """Return the `k` items with the highest `sum(decay^slot)`. Any spare ranks hold duplicates."""
    slots = jnp.arange(history.shape[1], dtype=jnp.float32)
    counts, negated_latest_slots = reduce_matches(history, history, [decay**slots], [-slots])
    decayed_counts = jnp.where((history >= 0) & (negated_latest_slots == -slots), counts, -jnp.inf)
    _, indices = jax.lax.top_k(decayed_counts, min(k, len(slots)))
    return jnp.take_along_axis(history, indices, axis=1)


@dataclasses.dataclass(frozen=True)
class Successors(Scorer):
    """Normalized transition counts from the recent items, and from the latest alone.

    It proposes the items with the highest recency-weighted counts.
    """

    candidates: int = 16
    kept: int = 32
    """Successors per item."""

    reads_model: ClassVar = False
    priors: ClassVar = {"recent": 1.0, "latest": 0.0}

    def __post_init__(self) -> None:
        require_positive(self, "kept")

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        scores = compute_transition_scores(
            inputs.training, inputs.item_count, normalize=True, max_successors=self.kept
        )
        return store_sparse_rows(scores)

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        successors, counts = gather_sparse_rows(tables, query.recent, self.kept)
        unseen_mask = jnp.all(successors[..., None] != query.recent[:, None, None], axis=-1)
        scores = (unseen_mask * counts * RECENCY_WEIGHTS[:, None]).reshape(len(counts), -1)
        _, indices = jax.lax.top_k(scores, min(self.candidates, scores.shape[1]))
        return jnp.take_along_axis(successors.reshape(scores.shape), indices, axis=1)

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        successors, counts = gather_sparse_rows(tables, query.recent, self.kept)
        match_mask = items[..., None, None] == successors[:, None]
        scores = 3 * reduce_row_sum(jnp.where(match_mask, counts[:, None], 0))[..., 0]
        return {
            "recent": jnp.log1p(jnp.sum(scores * RECENCY_WEIGHTS, axis=-1)),
            "latest": jnp.log1p(scores[..., 0]),
        }


@dataclasses.dataclass(frozen=True)
class Similarity(Scorer):
    """The recency-weighted sum of cosines between an item's vector and the recent items'."""

    reads_model: ClassVar = False
    needs: ClassVar = ("vectors",)
    priors: ClassVar = {"recent": 0.5}

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        assert inputs.content is not None
        vectors = inputs.content
        if vectors.dtype != np.float16:  # Smoothing already stores unit vectors in float16.
            vectors = map_rows(lambda rows: normalize_l2(rows).astype(np.float16), vectors)
        return {"vectors": vectors}

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        item_vectors = tables["vectors"][items].astype(jnp.float32)
        recent_vectors = tables["vectors"][query.recent].astype(jnp.float32)
        weights = ((query.recent >= 0) * RECENCY_WEIGHTS)[..., None]
        profiles = jnp.sum(recent_vectors * weights, axis=1, keepdims=True)
        return {"recent": 2 * reduce_row_sum(item_vectors * profiles)[..., 0]}


def _compute_history_cosines(
    unit_vectors: Float[Array, "item dim"], query: Query, items: Int[Array, "user candidate"]
) -> tuple[Float[Array, "user slot candidate"], Bool[Array, "user slot 1"]]:
    history = query.history[:, :_RESEMBLANCE_WINDOW]
    history_mask = (history >= 0)[..., None]
    history_vectors, item_vectors = (unit_vectors[x].astype(jnp.float32) for x in (history, items))
    cosines = compute_inner_products(history_vectors, item_vectors, "float32")
    return history_mask * cosines, history_mask


def _summarize_cosines(
    cosines: Float[Array, "user slot candidate"], history_mask: Bool[Array, "user slot 1"]
) -> Features:
    recent_cosines = cosines[:, : len(RECENCY_WEIGHTS)] * RECENCY_WEIGHTS[:, None]
    return {
        "recent": 2 * jnp.sum(recent_cosines, axis=1),
        "mean": 6 * jnp.sum(cosines, axis=1) / jnp.maximum(jnp.sum(history_mask, axis=1), 1),
    }


@dataclasses.dataclass(frozen=True)
class Resemblance(Similarity):
    """`Similarity`, and an item's cosine to the latest, the nearest and the average recent item."""

    priors: ClassVar = {"recent": 0.5, "latest": 0.0, "nearest": 0.0, "mean": 0.0}

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        cosines, history_mask = _compute_history_cosines(tables["vectors"], query, items)
        features = {"latest": 4 * cosines[:, 0], "nearest": 4 * jnp.max(cosines, axis=1)}
        return features | _summarize_cosines(cosines, history_mask)


@dataclasses.dataclass(frozen=True)
class Affinity(Scorer):
    """The cosine to the recent items and to the average one, of vectors smoothed by the log.

    A recount smooths them again, so they describe an item that became popular after training.
    """

    dim: int = 128
    """The number of leading principal components."""

    reads_model: ClassVar = False
    needs: ClassVar = ("vectors",)
    priors: ClassVar = {"recent": 0.0, "mean": 0.0}

    def __post_init__(self) -> None:
        require_positive(self, "dim")

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        assert inputs.content is not None
        vectors = map_rows(
            lambda rows: normalize_l2(rows[:, : self.dim].astype(np.float32)), inputs.content
        )
        return {"vectors": smooth_item_vectors(vectors, inputs.training).astype(np.float16)}

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        return _summarize_cosines(*_compute_history_cosines(tables["vectors"], query, items))


@dataclasses.dataclass(frozen=True)
class Frequency(Scorer):
    """An item's log count in training, and as a user's last item, which is high for new items."""

    reads_model: ClassVar = False
    priors: ClassVar = {"all": 0.0, "last": 0.0}

    def fit(self, inputs: ScorerFitInputs) -> Tables:
        logs = {"all": inputs.training, "last": inputs.training.take_latest(1)}
        return {
            name: np.log1p(log.count_items(inputs.item_count), dtype=np.float32)
            for name, log in logs.items()
        }

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        return {name: table[items] for name, table in tables.items()}


@dataclasses.dataclass(frozen=True)
class Repeats(Scorer):
    """Whether, how often and how recently an item occurs in the user's history.

    It proposes the items with the highest decayed counts. The weights become positive on logs
    with repeat consumption, and negative on logs without.
    """

    candidates: int = 16

    priors: ClassVar = {"ever": 0.0, "often": 0.0, "lately": 0.0}

    def propose(self, tables: Tables, query: Query) -> Int[Array, "user candidate"]:
        history = query.history[:, :_REPEAT_WINDOW]
        return find_most_repeated_items(history, _REPEAT_DECAY, self.candidates)

    def features(
        self, tables: Tables, query: Query, items: Int[Array, "user candidate"]
    ) -> Features:
        (counts,) = reduce_matches(items, query.history, [jnp.ones(1)])
        recency = jnp.sum((items[..., None] == query.recent[:, None]) * RECENCY_WEIGHTS, axis=-1)
        # These features are sparse; scaling them up weakens the L2 penalty on their effect.
        return {"ever": 4.0 * (counts > 0), "often": 4 * jnp.log1p(counts), "lately": 4 * recency}
