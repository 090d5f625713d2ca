"""Tests of SASRec's loss and search against a float64 softmax over items."""

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT, MAX_HISTORY, build_epoch
from scipy.special import log_softmax

from soda_jax.data.batches import build_history_batch
from soda_jax.data.training_batches import TrainingBatches, find_examples, get_prefixes
from soda_jax.kernels.dropout import Dropout
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.sasrec import SasRecConfig
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.tiger import NextItem
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runtime.mesh import Mesh

CONFIG = SasRecConfig(8, 2, 12, 2, MAX_HISTORY, "float32")
SIZES = CatalogueSizes(ITEM_COUNT, id_length=1, codebook_size=ITEM_COUNT, vector_dim=0)
MODEL = builders.create_random_weights(
    lambda rngs: SequenceModel(CONFIG.build(SIZES, rngs), HeadSizes(), rngs)
)
CATALOGUE = Catalogue(None, np.arange(ITEM_COUNT, dtype=np.int32)[:, None])
LOG = builders.create_random_log(12, MAX_HISTORY)


def compute_item_log_p(histories):
    """Encode one history per row, and apply a softmax that omits the embedding's padding rows."""
    batch = build_history_batch(histories, np.arange(len(histories))[:, None], MAX_HISTORY)

    @jax.jit
    def encode_histories(model):
        return model.to_module().backbone.encode_history(CATALOGUE, batch, Dropout(), True)[:, 0]

    embeddings = MODEL.arrays["backbone.embedding"][:ITEM_COUNT]
    return log_softmax(np.float64(encode_histories(MODEL)) @ embeddings.T, axis=1)


def test_next_item_on_packed_batch_is_full_softmax_after_every_prefix():
    (batch,) = build_epoch(TrainingBatches(LOG, MAX_HISTORY, 1000, True))

    @jax.jit
    def compute_loss(model, catalogue):
        return NextItem()(Forward(None, model.to_module(), catalogue, batch))

    prefixes = get_prefixes(LOG, find_examples(LOG), MAX_HISTORY)
    targets = LOG.events[prefixes.starts + prefixes.lengths]
    expected = -compute_item_log_p(prefixes)[np.arange(len(targets)), targets].mean()
    assert compute_loss(MODEL, CATALOGUE) == pytest.approx(expected, rel=1e-5)


def test_search_returns_exact_top_k_of_unseen_items():
    scores = compute_item_log_p(LOG)
    scores[LOG.flatten_events()] = -np.inf
    ranking = Searcher(MODEL, CATALOGUE, Mesh.create()).search(LOG, 5, excluded_items=LOG)
    np.testing.assert_array_equal(ranking.items, np.argsort(-scores, axis=1)[:, :5])
    np.testing.assert_allclose(ranking.scores, -np.sort(-scores, axis=1)[:, :5], atol=1e-5)
