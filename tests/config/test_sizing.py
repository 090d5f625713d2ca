import dataclasses

import numpy as np
import pytest
from builders import create_small_shop

from soda_jax import Recipe, SodaError, load_recipe
from soda_jax.config.sizing import resolve_auto_settings, resolve_tokenizer
from soda_jax.data.training_batches import TrainingBatches
from soda_jax.tokenization.imported_ids import ImportedIdConfig
from soda_jax.tokenization.lsh import LshConfig
from soda_jax.tokenization.rq_vae import RqVaeConfig


@dataclasses.dataclass(frozen=True)
class DerivedRqVaeConfig(RqVaeConfig):
    pass


@pytest.fixture(scope="module")
def dataset_with_ids():
    shop = create_small_shop()
    codes = np.stack(np.divmod(np.arange(len(shop.item_ids)), 300), axis=1)
    return dataclasses.replace(shop, codes=codes)


@pytest.mark.parametrize(
    ("ids", "expected"),
    [("auto", ImportedIdConfig(2, 300)), ("lsh", LshConfig(3, 256, 5)), ("learned", RqVaeConfig())],
)
def test_resolve_tokenizer_follows_recipe_ids(ids, expected, dataset_with_ids):
    assert resolve_tokenizer(Recipe(ids=ids, seed=5), dataset_with_ids).tokenizer == expected


def test_resolve_tokenizer_does_not_replace_a_custom_class_by_imported_ids(dataset_with_ids):
    with pytest.raises(SodaError, match="would replace DerivedRqVaeConfig"):
        resolve_tokenizer(Recipe(tokenizer=DerivedRqVaeConfig()), dataset_with_ids)


def test_recipe_does_not_replace_a_custom_class_by_random_ids():
    with pytest.raises(SodaError, match="would replace DerivedRqVaeConfig"):
        Recipe(tokenizer=DerivedRqVaeConfig(), ids="random")


def count_steps(recipe, dataset):
    recipe = resolve_auto_settings(recipe, dataset)
    assert resolve_auto_settings(recipe, dataset) == recipe
    config = recipe.generator
    batches = TrainingBatches(
        dataset.training, config.max_history, recipe.batch_size, config.one_pass, recipe.most_steps
    )
    return recipe.epochs * batches.step_count


@pytest.mark.parametrize("batch_size", [7, 30, 256, 100_000, None])
def test_tiger_paper_gin_has_200_000_steps_at_any_epoch_length(batch_size, dataset_with_ids):
    recipe = load_recipe("tiger_paper.gin", BATCH_SIZE=batch_size)
    assert count_steps(recipe, dataset_with_ids) == 200_000


def test_resolve_auto_settings_rounds_up_a_prime_step_count(dataset_with_ids):
    recipe = Recipe(epochs=None, batch_size=8, most_steps=10, total_steps=101)
    assert count_steps(recipe, dataset_with_ids) == 102


def test_epochs_override_total_steps(dataset_with_ids):
    recipe = resolve_auto_settings(load_recipe("tiger_paper.gin", EPOCHS=3), dataset_with_ids)
    assert (recipe.epochs, recipe.most_steps) == (3, 0)


@pytest.mark.parametrize(
    ("gin_file", "name"),
    [
        ("tiger.gin", "Recipe.total_steps"),
        ("tiger_paper.gin", "VectorConfig.whitening"),
        ("tiger_paper.gin", "VectorConfig.dim"),
    ],
)
def test_load_recipe_rejects_overridden_size(gin_file, name):
    with pytest.raises(SodaError, match=f"{name} has no effect"):
        load_recipe(gin_file, **{name: 1})
