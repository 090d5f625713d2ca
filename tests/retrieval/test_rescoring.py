"""Tests of the scorers and of rescoring against Python loops."""

import collections
import dataclasses
import functools

import builders
import jax
import numpy as np
import pytest
from builders import ITEM_COUNT, MAX_HISTORY
from scipy.special import log_softmax

from soda_jax.data.batches import build_history_batch
from soda_jax.errors import SodaError
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.gumbel import create_sampling
from soda_jax.retrieval.data_scorers import Frequency, Repeats, Similarity, Successors
from soda_jax.retrieval.mixer import FOLD_COUNT, Mixer, assign_folds
from soda_jax.retrieval.model_scorers import Decoder, ItemHead
from soda_jax.retrieval.rescoring import Rescorer, fit_data_tables, fit_scorer_tables
from soda_jax.retrieval.scorers import ScorerFitInputs
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.manifest import RunManifest
from soda_jax.runs.model_files import load_rescorer, save_data_scorer_tables, save_models
from soda_jax.runtime.mesh import Mesh

BEAM = 4
TRAINING = builders.create_random_log(60, 9, seed=1)
LOG = builders.create_random_log(9, 3 * MAX_HISTORY)
HISTORIES = LOG.to_lists()
MODEL, CATALOGUE = builders.create_model("pointer", has_item_head=True), builders.create_catalogue()
CONTENT = np.random.default_rng(2).normal(size=(ITEM_COUNT, 5)).astype(np.float32)
SCORERS = (
    Decoder(),
    ItemHead(candidates=3, shortlist=25),
    Successors(candidates=3, kept=ITEM_COUNT),
    Similarity(),
    Frequency(),
    Repeats(candidates=2),
)


@pytest.fixture(scope="module")
def fit_inputs():
    return ScorerFitInputs(TRAINING, ITEM_COUNT, CONTENT, Mesh.create(), MODEL, CATALOGUE)


@pytest.fixture(scope="module")
def rescorer(fit_inputs):
    rescorer = Rescorer.from_priors(SCORERS, fit_scorer_tables(SCORERS, fit_inputs))
    rng, shapes = np.random.default_rng(0), (10, (3, 10), 3, 3)
    mixers = (
        Mixer(*(np.float32(rng.normal(0, 0.3, x)) for x in shapes)) for _ in range(FOLD_COUNT)
    )
    return dataclasses.replace(rescorer, mixers=tuple(mixers))


@pytest.fixture(scope="module")
def searcher(rescorer):
    return Searcher(MODEL, CATALOGUE, Mesh.create(), rescorer)


@pytest.fixture(scope="module")
def beam_ranking(searcher):
    return searcher.search(LOG, BEAM, rescore=False)


@pytest.fixture(scope="module")
def candidates(searcher):
    return searcher.gather_candidates(LOG, BEAM)


@pytest.fixture
def saved_run(fit_inputs, rescorer, tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_manifest(
        RunManifest(versions={}, data_fingerprint="", beam=BEAM, content=None, settings={})
    )
    save_data_scorer_tables(directory, fit_data_tables(SCORERS, fit_inputs))
    save_models(directory, None, MODEL, rescorer, exclude_seen=True)
    return directory


@functools.cache
def compute_item_head_cosines():
    @jax.jit
    def compute_cosines(weights, catalogue, batch):
        model = weights.to_module()
        context = model.backbone.encode_history(catalogue, batch, Dropout(), True)
        keys = model.compute_item_keys(catalogue, np.arange(ITEM_COUNT))
        return model.compute_item_queries(context)[:, 0] @ keys.T

    rows = np.arange(len(LOG))[:, None]
    batch = build_history_batch(LOG.take_latest(MAX_HISTORY), rows, MAX_HISTORY)
    return np.asarray(compute_cosines(MODEL, CATALOGUE, batch))


@functools.cache
def compute_successor_scores():
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for items in TRAINING.to_lists():
        for index, item in enumerate(items):
            for gap, successor in enumerate(items[index + 1 : index + 6], 1):
                counts[item, successor] += 1 / gap
    return counts / np.sqrt(counts.sum(axis=1, keepdims=True) + 1)


def get_weighted_recent_items(history):
    return [(0.65**age, item) for age, item in enumerate(history[::-1][:8])]


def compute_expected_features(user, item, beam_ranking):
    history, sequences, scores = HISTORIES[user], TRAINING.to_lists(), compute_successor_scores()
    recent = get_weighted_recent_items(history)
    log_p = dict(zip(beam_ranking.items[user], beam_ranking.scores[user], strict=True))
    unit_vectors = CONTENT / np.linalg.norm(CONTENT, axis=1, keepdims=True)
    return [
        log_p.get(item, min(log_p.values())),
        10 * compute_item_head_cosines()[user, item],
        np.log1p(3 * sum(weight * scores[source, item] for weight, source in recent)),
        np.log1p(3 * scores[history[-1], item]),
        2 * sum(weight * unit_vectors[source] @ unit_vectors[item] for weight, source in recent),
        np.log1p(sum(sequence.count(item) for sequence in sequences)),
        np.log1p(sum(sequence[-1] == item for sequence in sequences)),
        4 * (item in history),
        4 * np.log1p(history.count(item)),
        4 * sum(weight for weight, source in recent if source == item),
    ]


def test_gather_candidates_starts_with_beam(candidates, beam_ranking):
    np.testing.assert_array_equal(candidates.items[:, :BEAM], beam_ranking.items)


def test_search_with_and_without_seen_equals_separate_rescored_searches(searcher):
    expected = [searcher.search(LOG, BEAM, excluded) for excluded in (None, LOG)]
    assert (expected[0].items != expected[1].items).any()
    np.testing.assert_array_equal(searcher.search_with_and_without_seen(LOG, BEAM), expected)


def test_gather_candidates_removes_duplicates(candidates):
    for items in candidates.items:
        assert len(set(items[items >= 0])) == np.sum(items >= 0)


def test_item_head_proposes_best_unseen_items_of_shortlist(candidates):
    for history, cosines, items in zip(
        HISTORIES, compute_item_head_cosines(), candidates.items, strict=True
    ):
        shortlist = [item for item in CATALOGUE.popularity.items[:25] if item not in history]
        assert set(sorted(shortlist, key=cosines.__getitem__)[-3:]) <= set(items)


def test_repeats_proposes_items_with_highest_decayed_counts(candidates):
    for history, items in zip(HISTORIES, candidates.items, strict=True):
        decayed_counts = collections.Counter()
        for age, item in enumerate(history[::-1]):
            decayed_counts[item] += 0.98**age
        assert {item for item, _ in decayed_counts.most_common(2)} <= set(items)


def test_successors_proposes_best_unseen_successor(candidates):
    for history, items in zip(HISTORIES, candidates.items, strict=True):
        recent = get_weighted_recent_items(history)
        scores = np.max([weight * compute_successor_scores()[item] for weight, item in recent], 0)
        scores[history[-8:]] = 0
        assert scores[items[items >= 0]].max() == pytest.approx(scores.max())


def test_gather_candidates_features_match_python_loop(candidates, beam_ranking):
    for user, (items, features) in enumerate(zip(*candidates, strict=True)):
        expected = [
            compute_expected_features(user, item, beam_ranking) for item in items[items >= 0]
        ]
        np.testing.assert_allclose(features.T[items >= 0], expected, atol=3e-3)


def compute_expected_scores(mixers, features):
    scores = [
        [
            np.dot(weights, x)
            + sum(v * max(np.dot(w, x) + b, 0) for w, b, v in zip(*layer, strict=True))
            for x in np.float64(features.T)
        ]
        for weights, *layer in mixers
    ]
    return np.mean(scores, axis=0)


@pytest.mark.parametrize("uses_folds", [False, True])
def test_search_ranks_candidates_by_mixers(rescorer, candidates, uses_folds):
    rescorer, folds = dataclasses.replace(rescorer, uses_folds=uses_folds), assign_folds(LOG.users)
    assert len(set(folds)) > 1
    ranking = Searcher(MODEL, CATALOGUE, Mesh.create(), rescorer).search(LOG, BEAM)
    for user, (items, features) in enumerate(zip(*candidates, strict=True)):
        mixers = [rescorer.mixers[folds[user]]] if uses_folds else rescorer.mixers
        log_p = log_softmax(compute_expected_scores(mixers, features[:, items >= 0]))
        top_indices = np.argsort(-log_p)[:BEAM]
        assert ranking.items[user].tolist() == items[items >= 0][top_indices].tolist()
        np.testing.assert_allclose(ranking.scores[user], log_p[top_indices], atol=1e-4)


def test_search_fills_ranking_without_excluded_items(searcher):
    histories = [*HISTORIES, list(range(2, ITEM_COUNT)) * 7, list(range(ITEM_COUNT))]
    log = builders.create_sequences(histories)
    for history, items in zip(histories, searcher.search(log, BEAM, log).items, strict=True):
        ranked_items = set(items[items >= 0].tolist())
        assert not ranked_items & set(history)
        assert len(ranked_items) == min(BEAM, ITEM_COUNT - len(set(history)))


def test_search_samples_from_tempered_scores(searcher, rescorer, candidates):
    items, features, draw_count = candidates.items[0], candidates.features[0], 3000
    expected = np.exp(
        log_softmax(compute_expected_scores(rescorer.mixers, features[:, items >= 0]) / 2)
    )
    ranking = searcher.search(LOG[np.zeros(draw_count, int)], BEAM, sampling=create_sampling(2, 0))
    frequencies = np.bincount(ranking.items[:, 0], minlength=ITEM_COUNT) / draw_count
    np.testing.assert_allclose(frequencies[items[items >= 0]], expected, atol=0.03)


def test_successors_fit_keeps_highest_scores(fit_inputs):
    tables = Successors(kept=3).fit(fit_inputs)
    for item, scores in enumerate(compute_successor_scores()):
        counts = tables["counts"][tables["starts"][item] : tables["starts"][item + 1]]
        np.testing.assert_allclose(np.sort(counts), np.sort(scores[scores > 0])[-3:], rtol=1e-5)


def test_load_rescorer_restores_scorers_tables_and_weights(saved_run, rescorer):
    restored = load_rescorer(saved_run)
    assert restored.scorers == SCORERS
    jax.tree.map(np.testing.assert_array_equal, restored, rescorer)


def test_load_rescorer_rejects_undefined_scorer_class(saved_run):
    record = {"class": "UndefinedScorer", "module": None, "settings": {}, "weights": {}}
    saved_run.update_manifest(scorers={"UndefinedScorer": record})
    with pytest.raises(SodaError, match="UndefinedScorer is not defined"):
        load_rescorer(saved_run)
