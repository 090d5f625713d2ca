"""Builds a recipe's models, and checks that they support its losses and scorers."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from soda_jax.config.recipe import Recipe
from soda_jax.config.registry import deserialize_config, serialize_config
from soda_jax.errors import require
from soda_jax.io.arrays import load_arrays
from soda_jax.layers.weights import Weights
from soda_jax.models.backbone import Backbone
from soda_jax.models.catalogue import Catalogue, CatalogueSizes
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.tokenization.residual_quantizer import ResidualQuantizer
from soda_jax.tokenization.tokenizer import Tokenizer

# The methods that each of `Loss.needs` and `Scorer.needs` calls. Every run has the need "".
_TOKENIZER_METHODS = {
    "": ("encode",),
    "quantization": ("quantize", "reconstruct"),
    "soft_assignments": ("compute_soft_assignments",),
}
_BACKBONE_METHODS = {
    "": ("encode_history", "decode_step"),
    "soft_assignments": ("pool_history",),
    "item_head": ("pool_history", "embed_items"),
}


def _create_rngs(recipe: Recipe, index: int) -> nnx.Rngs:
    """Derive the key on the host, since `jax.random.split` would be compiled."""
    key_data = np.random.SeedSequence([recipe.seed, index]).generate_state(2)
    return nnx.Rngs(jax.random.wrap_key_data(key_data, impl="threefry2x32"))  # type: ignore[arg-type]


def _defines_method(module: nnx.Module, protocol: type, name: str) -> bool:
    return getattr(type(module), name) is not getattr(protocol, name)


def _check_module(
    module: Tokenizer | Backbone, protocol: type, config: object, needs: set[str]
) -> None:
    name = type(module).__name__
    require(
        isinstance(module, protocol) and getattr(module, "config", None) == config,
        f"{type(config).__name__}.build returned a {name} without that config; return a "
        f"{protocol.__name__} that passes it to super().__init__.",
    )
    is_tokenizer = protocol is Tokenizer
    methods_by_need = _TOKENIZER_METHODS if is_tokenizer else _BACKBONE_METHODS
    for need in ("", *sorted(needs)):
        for method in methods_by_need.get(need, ()):
            remedy = f", or remove the losses and scorers that need {need!r}" if need else ""
            if need == "quantization":
                remedy += ", or set its config's is_trainable to False"
            require(
                _defines_method(module, protocol, method),
                f"{name} does not define {method}; define it{remedy}.",
            )
    require(
        not (is_tokenizer and "codebooks" in needs) or isinstance(module, ResidualQuantizer),
        f"{name} has no codebooks; remove the losses that need them, such as DiversityRegularizer.",
    )


def check_configs_are_storable(recipe: Recipe) -> None:
    """Reject, before training, a config that a run could not load as the same class and values."""
    for config in (recipe.tokenizer, recipe.generator, *recipe.scorers):
        require(
            deserialize_config(serialize_config(config), object) == config,
            f"{type(config).__name__} would load as another class or with other values; create it "
            "again from its current definition, with a name that is unique in its module.",
        )


def create_tokenizer(recipe: Recipe, vector_dim: int) -> Weights[Tokenizer]:
    tokenizer = recipe.tokenizer.build(vector_dim, _create_rngs(recipe, 0))
    _check_module(tokenizer, Tokenizer, recipe.tokenizer, recipe.needs)
    return Weights.from_module(tokenizer)


def create_model(
    recipe: Recipe, sizes: CatalogueSizes, latent_dim: int, catalogue: Catalogue | None = None
) -> Weights[SequenceModel]:
    """Build the backbone, with only the heads that the recipe reads, and fit it to `catalogue`."""
    rngs, needs = _create_rngs(recipe, 1), recipe.needs
    backbone = recipe.generator.build(sizes, rngs)
    _check_module(backbone, Backbone, recipe.generator, needs)
    if catalogue:
        backbone.fit(catalogue)
    reads_latents = bool(needs & {"latents", "soft_assignments"})
    has_projection = reads_latents and _defines_method(backbone, Backbone, "pool_history")
    heads = HeadSizes(
        latent_dim=latent_dim if has_projection else 0,
        preference_dim=sizes.vector_dim if "preferences" in needs else 0,
        has_item_head="item_head" in needs,
    )
    model = Weights.from_module(SequenceModel(backbone, heads, rngs))
    if recipe.initial_weights is None:
        return model
    arrays = {
        f"backbone.{name}": x for name, x in load_arrays(Path(recipe.initial_weights)).items()
    }
    return model.load_arrays(arrays, recipe.initial_weights, prefix="backbone.t5.")
