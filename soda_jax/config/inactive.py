"""Finds the settings that a recipe contains, but that cannot affect its run."""

from collections.abc import Iterator
from typing import Any

from soda_jax.config.fields import get_setting_values, is_config, iterate_config_fields
from soda_jax.config.recipe import Recipe

type SettingKey = tuple[int, str]
"""The `id` of a config, and the name of one of its fields."""

_RQ_VAE_ONLY_FIELDS = (
    *("layers", "collision_token", "balanced_start"),
    *("sinkhorn_epsilon", "precision", "max_siblings"),
)


def find_inactive_settings(recipe: Recipe) -> dict[SettingKey, str]:
    """Return the reason for each setting that has no effect on any dataset."""
    reasons: dict[SettingKey, str] = {}
    for config, names, reason in _iterate_inactive_fields(recipe):
        for name in names:
            reasons.setdefault((id(config), name), reason)
            for _, child in iterate_config_fields(getattr(config, name)):
                for child_name in get_setting_values(child) if is_config(child) else ():
                    reasons.setdefault((id(child), child_name), reason)
    return reasons


def _iterate_inactive_fields(recipe: Recipe) -> Iterator[tuple[Any, tuple[str, ...], str]]:
    if not recipe.generator.uses_semantic_ids:
        reason = f"{type(recipe.generator).__name__} has no tokenizer"
        yield recipe, ("tokenizer", "pretraining", "shrink_ids"), reason
        if not recipe.uses_vectors:
            yield recipe, ("vectors", "collaborative"), reason
    elif not recipe.trains_tokenizer:
        reason = "this tokenizer is not trained"
        yield recipe, ("pretraining",), reason
        yield from ((stage, ("tokenizer", "tokenizer_every"), reason) for stage in recipe.stages)
        if recipe.has_rq_vae_config:
            yield recipe.tokenizer, _RQ_VAE_ONLY_FIELDS, reason
    elif not recipe.pretraining.epochs:
        fields = "phase", "batch_size", "restart_every"
        yield recipe.pretraining, fields, "the tokenizer is not pretrained (TOKENIZER_EPOCHS is 0)"
    if recipe.pretraining.id_checkpoints == 1:
        yield recipe.pretraining, ("id_checkpoint_every",), "Pretraining.id_checkpoints is 1"
    if recipe.vectors.raw:
        yield recipe.vectors, ("whitening",), "VectorConfig.raw is True"
        if recipe.vectors.source in ("content", "collaborative"):
            yield recipe.vectors, ("dim",), "VectorConfig.raw is True"
    if recipe.epochs is not None:
        yield recipe, ("total_steps",), "EPOCHS is not None"
        if recipe.generator.max_history and getattr(recipe.generator, "layers", 1):
            yield recipe, ("budget_minutes",), "EPOCHS and the backbone's sizes are all given"
    if not recipe.scorers:
        yield recipe, ("mixer_width",), "the recipe has no scorers"
    for phase in recipe.active_phases:
        for term in phase.losses:
            if not term.weight:
                fields = tuple(name for name in get_setting_values(term) if name != "weight")  # type: ignore[assignment]
                yield term, fields, f"{type(term).__name__} has a weight of 0"
