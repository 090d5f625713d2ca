import dataclasses

import pytest
from builders import SIZES, TINY_GIN, record_compilations

from soda_jax import Backbone, BackboneConfig, SodaError, Tokenizer, TokenizerConfig, load_recipe
from soda_jax.models.generator_config import GeneratorConfig
from soda_jax.models.sequence_model import HeadSizes
from soda_jax.training.initialization import create_model, create_tokenizer


class SearchOnlyBackbone(Backbone):
    def encode_history(self, catalogue, batch, dropout, for_search):
        return None

    def decode_step(self, context, level, previous_codes, cache, dropout):
        return None


@dataclasses.dataclass(frozen=True)
class SearchOnlyConfig(BackboneConfig):
    def build(self, sizes, rngs):
        return SearchOnlyBackbone(self, sizes, 8)


@dataclasses.dataclass(frozen=True)
class DelegatingConfig(BackboneConfig):
    def build(self, sizes, rngs):
        return SearchOnlyBackbone(GeneratorConfig(), sizes, 8)


class EncodeOnlyTokenizer(Tokenizer):
    def encode(self, vectors):
        return None


@dataclasses.dataclass(frozen=True)
class EncodeOnlyConfig(TokenizerConfig):
    codebook_size: int = 4

    def build(self, vector_dim, rngs):
        return EncodeOnlyTokenizer(self, vector_dim)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("tiger.gin", HeadSizes()),
        ("rescored_t5.gin", HeadSizes(has_item_head=True)),
        ("soda_tiger.gin", HeadSizes(latent_dim=4)),
        ("etegrec.gin", HeadSizes(latent_dim=4, preference_dim=SIZES.vector_dim)),
    ],
)
def test_create_model_builds_only_the_heads_that_are_read(method, expected):
    assert create_model(load_recipe(method, TINY_GIN), SIZES, 4).to_module().heads == expected


@pytest.mark.parametrize("method", ["rescored_t5.gin", "etegrec.gin", "sasrec.gin"])
def test_create_model_and_tokenizer_compile_nothing_for_new_shapes(method):
    create_model(load_recipe("tiger.gin", TINY_GIN), SIZES, 4)
    recipe = load_recipe(method, "one_pass.gin")
    with record_compilations() as names:
        create_model(recipe, SIZES, 9)
        create_tokenizer(recipe, 11)
    assert names == []


def test_create_model_depends_only_on_seed():
    first, repeated, other = (
        create_model(load_recipe("tiger.gin", TINY_GIN, SEED=seed), SIZES, 4)
        .arrays["backbone.t5.token_embedder.embedding"]
        .tolist()
        for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_create_model_names_the_method_that_a_loss_needs():
    recipe = dataclasses.replace(load_recipe("soda_tiger.gin"), generator=SearchOnlyConfig())
    with pytest.raises(SodaError, match="SearchOnlyBackbone does not define pool_history"):
        create_model(recipe, SIZES, 4)


def test_create_model_rejects_a_backbone_that_would_store_another_config():
    recipe = dataclasses.replace(load_recipe("tiger.gin"), generator=DelegatingConfig())
    with pytest.raises(SodaError, match="without that config"):
        create_model(recipe, SIZES, 4)


def test_create_tokenizer_names_the_method_that_a_loss_needs():
    recipe = dataclasses.replace(load_recipe("tiger.gin"), tokenizer=EncodeOnlyConfig())
    with pytest.raises(
        SodaError, match=r"EncodeOnlyTokenizer does not define quantize.*is_trainable"
    ):
        create_tokenizer(recipe, 4)
