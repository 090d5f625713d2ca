"""Tests of backbones and search for IDs of several groups, against exhaustive scoring."""

import dataclasses
import functools

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT, MAX_HISTORY
from flax import nnx
from scipy.special import expit, log_softmax, softmax

from soda_jax.data.batches import build_history_batch
from soda_jax.errors import SodaError
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.gumbel import create_sampling
from soda_jax.models.catalogue import CatalogueSizes
from soda_jax.models.parallel import ParallelConfig
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.retrieval import id_groups
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runtime.mesh import Mesh

BEAM, SIZES = 4, CatalogueSizes(ITEM_COUNT, id_length=4, codebook_size=8, vector_dim=7)
LOG = builders.create_random_log(7, 2 * MAX_HISTORY)
T5_CONFIG = dataclasses.replace(builders.T5_CONFIG, encoder_layers=1, decoder_layers=1)
CONFIGS = {
    "parallel": ParallelConfig(16, 2, 24, 1, MAX_HISTORY, temperature=0.2, precision="float32"),
    "sets": dataclasses.replace(
        builders.LAYOUTS["one_pass"], t5=T5_CONFIG, pointer=True, id_sets=2
    ),
}
# Each set's ID is a distinct pair of codes: columns 0 and 2, and columns 1 and 3.
KEYS = np.stack([np.random.default_rng(seed).permutation(64)[:ITEM_COUNT] for seed in (0, 1)], 1)
IDS = np.hstack(np.divmod(KEYS, 8)).astype(np.int32)
CATALOGUE = builders.create_catalogue()._replace(ids=IDS)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """Score the 40 items in three chunks of 14, so that the last one is padded."""
    monkeypatch.setattr(id_groups, "_ITEMS_PER_CHUNK", 15)


@functools.cache
def create_model(name):
    return builders.create_random_weights(
        lambda rngs: SequenceModel(CONFIGS[name].build(SIZES, rngs), HeadSizes(), rngs)
    )


def create_searcher(name):
    return Searcher(create_model(name), CATALOGUE, Mesh.create())


@jax.jit
def decode_ids(model, catalogue, batch, ids):
    backbone = model.to_module().backbone
    context = backbone.encode_history(catalogue, batch, Dropout(), False)
    return backbone.decode_targets(context, ids, Dropout()).logits, context


def decode_for_all_users(name, ids):
    """Return `[user, id, level, code]` logits by teacher forcing, and the context."""
    rows = np.repeat(np.arange(len(LOG)), len(ids))[:, None]
    batch = build_history_batch(LOG.take_latest(MAX_HISTORY), rows, MAX_HISTORY)
    tiled_ids = np.tile(ids, (len(LOG), 1))[:, None]
    logits, context = decode_ids(create_model(name), CATALOGUE, batch, tiled_ids)
    return np.float64(logits).reshape(len(LOG), *ids.shape, -1), context


@functools.cache
def compute_code_log_p(name):
    log_p = log_softmax(decode_for_all_users(name, IDS)[0], axis=-1)
    return np.take_along_axis(log_p, IDS[None, ..., None], -1)[..., 0]


def list_candidates(name, user, eligible):
    """Return the items that search chooses from, and their scores."""
    log_p = compute_code_log_p(name)[user]
    if name == "parallel":
        return eligible, log_p[eligible].mean(axis=1)
    candidates = set()
    for group in range(2):
        prefix_log_p = {IDS[item, group]: log_p[item, group] for item in eligible}
        prefixes = sorted(prefix_log_p, key=prefix_log_p.get)[-BEAM:]
        items = eligible[np.isin(IDS[eligible, group], prefixes)]
        candidates.update(items[np.argsort(log_p[items, group::2].sum(axis=1))[-BEAM:]])
    items = np.array(sorted(candidates), int)
    return items, log_p[items].sum(axis=1) / 2


def assert_matches_reference(name, ranking, eligible_lists):
    for user, eligible in enumerate(eligible_lists):
        items, scores = list_candidates(name, user, eligible)
        order = np.argsort(-scores)[:BEAM]
        assert ranking.items[user].tolist() == [*items[order], *[-1] * (BEAM - len(order))]
        np.testing.assert_allclose(ranking.scores[user, : len(order)], scores[order], atol=1e-4)


def test_parallel_logits_are_cosines_of_residual_heads():
    logits, context = decode_for_all_users("parallel", IDS)
    arrays = {name: np.float64(x) for name, x in create_model("parallel").arrays.items()}
    latest = np.float64(context.latest_states)[::ITEM_COUNT]
    updates = latest @ arrays["backbone.code_heads.kernel"] + arrays["backbone.code_head_bias"]
    queries = latest + (updates * expit(updates)).reshape(len(LOG), 4, 16)
    keys = arrays["backbone.embedding"].reshape(4, 8, 16)
    queries, keys = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (queries, keys))
    expected = np.einsum("ulw,lcw->ulc", queries, keys) / 0.2
    np.testing.assert_allclose(logits[:, 0], expected, atol=1e-4)


def test_parallel_states_ignore_later_slots_and_other_histories():
    batch = build_history_batch(LOG.take_latest(MAX_HISTORY), np.zeros((1, 1), int), MAX_HISTORY)
    batch = batch._replace(
        items=np.array([[0, 1, 2, 3, 4, 5], [9, 9, 2, 3, 9, 9], [0, 1, 9, 3, 4, 5]]),
        segments=np.tile([1, 1, 2, 2, 2, 2], (3, 1)),
        target_slots=np.full((3, 1), 3),
    )

    @jax.jit
    def summarize_batch(model, catalogue, batch):
        backbone = model.to_module().backbone
        context = backbone.encode_history(catalogue, batch, Dropout(), False)
        return backbone.pool_history(context), backbone.summarize_history(context)

    for original, equivalent, different in summarize_batch(
        create_model("parallel"), CATALOGUE, batch
    ):
        np.testing.assert_allclose(equivalent, original, atol=1e-5)
        assert np.abs(different - original).max() > 1e-2


def test_decode_targets_conditions_a_set_only_on_its_own_codes():
    changed_ids = (IDS + np.array([1, 0, 0, 0], np.int32)) % 8
    logits, changed_logits = (decode_for_all_users("sets", ids)[0] for ids in (IDS, changed_ids))
    changes = np.abs(changed_logits - logits).max(axis=(0, 1, 3))
    assert (changes > 1e-5).tolist() == [False, False, True, False]


@pytest.mark.parametrize("name", CONFIGS)
def test_search_matches_reference_with_and_without_seen_items(name):
    with_seen, without_seen = create_searcher(name).search_with_and_without_seen(LOG, BEAM)
    assert_matches_reference(name, with_seen, [np.arange(ITEM_COUNT)] * len(LOG))
    unseen = [np.setdiff1d(np.arange(ITEM_COUNT), history) for history in LOG.to_lists()]
    assert_matches_reference(name, without_seen, unseen)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("has_allow_list", [False, True])
def test_search_matches_reference_within_allow_and_block_lists(name, has_allow_list):
    searcher, rng = create_searcher(name), np.random.default_rng(0)
    for eligible_count in (1, 3, 12, 30):
        blocked = np.sort(rng.permutation(ITEM_COUNT)[eligible_count:])
        allowed = np.setdiff1d(np.arange(ITEM_COUNT), blocked)
        scope = searcher.create_scope(
            *(allowed, blocked[:0]) if has_allow_list else (None, blocked)
        )
        eligible = [np.setdiff1d(allowed, history) for history in LOG.to_lists()]
        assert_matches_reference(name, searcher.search(LOG, BEAM, LOG, scope=scope), eligible)


@pytest.mark.parametrize("name", CONFIGS)
def test_search_samples_candidates_from_tempered_scores_without_replacement(name):
    log, temperature = LOG[np.zeros(2000, int)], 0.5
    items, scores = list_candidates(name, 0, np.setdiff1d(range(ITEM_COUNT), LOG.to_lists()[0]))
    draws = create_searcher(name).search(log, BEAM, log, sampling=create_sampling(temperature, 0))
    assert all(len(set(row) & set(items)) == BEAM for row in draws.items.tolist())
    first_p = softmax(scores / temperature)
    odds = first_p / (1 - first_p)
    for rank, probabilities in enumerate((first_p, first_p * (odds.sum() - odds))):
        counts = np.bincount(draws.items[:, rank], minlength=ITEM_COUNT)[items]
        expected = len(log) * probabilities
        assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 1).all()


def test_new_item_searcher_scores_a_new_id_as_the_trained_item_that_has_it():
    searcher = create_searcher("parallel").create_new_item_searcher(IDS[:10])
    ranking = searcher.search(LOG, BEAM)
    ranking = ranking._replace(items=ranking.items - ITEM_COUNT)
    assert_matches_reference("parallel", ranking, [np.arange(10)] * len(LOG))


def test_searcher_rejects_a_set_that_does_not_identify_items():
    ids = IDS.copy()
    ids[1, 1::2] = ids[0, 1::2]
    with pytest.raises(SodaError, match="groups=2 and collision_token=True"):
        Searcher(create_model("sets"), CATALOGUE._replace(ids=ids), Mesh.create())


def test_generate_ids_rejects_several_groups():
    with pytest.raises(SodaError, match="4 independent groups"):
        create_searcher("parallel").generate_ids(LOG, BEAM)


def test_build_rejects_ids_that_do_not_split_into_sets():
    with pytest.raises(SodaError, match="IDs of 3 codes do not split"):
        CONFIGS["sets"].build(builders.SIZES, nnx.Rngs(0))


@pytest.mark.parametrize("setting", [{"heads": 3}, {"temperature": 0}, {"item_dropout": 1.0}])
def test_parallel_config_rejects_invalid_setting(setting):
    with pytest.raises(SodaError, match=next(iter(setting))):
        ParallelConfig(**setting)
