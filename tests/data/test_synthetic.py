"""Tests for the synthetic dataset."""

from soda_jax.data.synthetic import generate_synthetic_dataset


def test_generate_synthetic_dataset_fills_categories():
    dataset = generate_synthetic_dataset(1)
    assert len(set(dataset.categories)) == 10
    for text, category in zip(dataset.texts, dataset.categories, strict=True):
        assert text.endswith(f" categories: {category}.")
