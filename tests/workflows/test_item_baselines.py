"""End-to-end tests of GRU4Rec's and BERT4Rec's gin files."""

import pytest
from builders import train_on_dataset

from soda_jax import Recommender, evaluate, load_recipe
from soda_jax.data.synthetic import generate_synthetic_dataset


@pytest.mark.slow
@pytest.mark.parametrize(("gin_file", "epochs"), [("gru4rec.gin", 8), ("bert4rec.gin", 18)])
def test_trained_baseline_outperforms_popularity(tmp_path, gin_file, epochs):
    recipe = load_recipe(gin_file, EPOCHS=epochs, BATCH_SIZE=256)
    run = train_on_dataset(generate_synthetic_dataset(1500), tmp_path, recipe)
    results = evaluate(Recommender(run), "valid")
    assert results["recall@10"] > 4 * results["popularity"]["recall@10"]
