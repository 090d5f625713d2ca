"""Tests of `Recommender.similar` against a full sort of the cosines."""

import numpy as np
import pytest
from builders import FIXTURES

from soda_jax import Options, Recommender, SodaError
from soda_jax.io.arrays import load_arrays
from soda_jax.runs.changes import load_changes
from soda_jax.runs.item_tables import load_item_tables


def assert_nearest(recommender, vectors, item, options, ineligible):
    vectors = np.float64(vectors) / np.linalg.norm(np.float64(vectors), axis=1, keepdims=True)
    query = vectors[recommender.item_ids.index(item)]
    cosines = dict(zip(recommender.item_ids, vectors @ query, strict=True))
    expected = sorted((x for other, x in cosines.items() if other not in ineligible), reverse=True)
    result = recommender.similar(item, options)
    assert ineligible.isdisjoint(result.items)
    assert result.scores == pytest.approx(expected[: options.k], abs=1e-5)
    assert result.scores == pytest.approx([cosines[other] for other in result.items], abs=1e-5)


@pytest.mark.parametrize("max_converted_values", [0, 2**26])
@pytest.mark.parametrize(("item", "k"), [("P001", 5), ("new", 5), ("P001", 1000)])
def test_similar_ranks_other_available_items_by_cosine(monkeypatch, max_converted_values, item, k):
    name = "soda_jax.inference.similar_items._MAX_CONVERTED_VALUES"
    monkeypatch.setattr(name, max_converted_values)
    recommender = Recommender(FIXTURES / "format_4/default")
    changes = load_changes(recommender.directory)
    vectors = np.vstack([load_item_tables(recommender.directory).vectors.content, changes.vectors])
    (withdrawn,) = (recommender.item_ids[index] for index in changes.withdrawn)
    options = Options(k, block=["P002"])
    assert_nearest(recommender, vectors, item, options, {item, withdrawn, "P002"})


def test_similar_uses_item_embeddings_of_run_without_vectors():
    run = FIXTURES / "format_2/sasrec"
    recommender = Recommender(run)
    table = load_arrays(run / "recommender.safetensors")["embedding"][: len(recommender.item_ids)]
    item, *others = recommender.item_ids
    assert_nearest(recommender, table, item, Options(allow=others[:20]), {item, *others[20:]})


def test_similar_rejects_unknown_item():
    with pytest.raises(SodaError, match="'missing'"):
        Recommender(FIXTURES / "format_4/default").similar("missing", Options(skip_unknown=True))
