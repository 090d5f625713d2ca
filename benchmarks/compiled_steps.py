"""Traces the training steps for any catalogue size and mesh, without allocating their arrays."""

import math
import re
from typing import Literal, NamedTuple

import jax
import numpy as np

from soda_jax.config.recipe import Recipe
from soda_jax.data.batches import Batch
from soda_jax.models.catalogue import Catalogue, CatalogueSizes, Popularity
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh
from soda_jax.training.epoch import STEPS_PER_CALL, StepInputs, loop_over_steps
from soda_jax.training.initialization import create_model, create_tokenizer
from soda_jax.training.steps import (
    Objective,
    create_train_state,
    run_recommender_step,
    run_tokenizer_step,
)

_COLLECTIVE_PATTERN = re.compile(
    r" = (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY_TYPE_PATTERN = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


class DeviceCosts(NamedTuple):
    """The memory and communication of one device."""

    argument_bytes: int
    temporary_bytes: int
    collective_bytes: int
    """The results of all collectives. One in a loop, of steps or microbatches, counts once."""


def trace_step(
    recipe: Recipe,
    model_name: Literal["tokenizer", "recommender"],
    item_count: int,
    vector_dim: int,
    row_count: int,
    mesh: Mesh,
) -> jax.stages.Traced:
    """Trace a step of the first stage, on `row_count` one-pass rows of `max_history` slots.

    `recipe.tokenizer` must be an `RqVaeConfig`, whose ID length does not depend on the data.
    """
    spec = jax.ShapeDtypeStruct
    tokenizer = jax.eval_shape(lambda: create_tokenizer(recipe, vector_dim))
    config, module = recipe.tokenizer, tokenizer.to_module()
    id_length = config.levels + config.collision_token
    sizes = CatalogueSizes(item_count, id_length, config.codebook_size, vector_dim)
    model = jax.eval_shape(lambda: create_model(recipe, sizes, module.latent_dim))
    step, trained, frozen = {
        "tokenizer": (run_tokenizer_step, tokenizer, model),
        "recommender": (run_recommender_step, model, tokenizer),
    }[model_name]
    phase = getattr(recipe.stages[0], model_name)
    objective = Objective.from_phase(phase, 1000, recipe.dropout, recipe.microbatches)
    item_indices = spec((item_count,), np.int32)
    catalogue = Catalogue(
        spec((item_count, vector_dim), np.float32),
        spec((item_count, sizes.id_length), np.int32),
        spec((item_count, module.latent_dim), np.float32) if module.has_encoder else None,
        popularity=Popularity(item_indices, item_indices),
    )
    arguments = jax.eval_shape(create_train_state, trained, objective.optimizer), frozen, catalogue
    arguments = jax.tree.map(
        lambda array, sharding: spec(array.shape, array.dtype, sharding=sharding),
        arguments,
        mesh.get_shardings(arguments),
    )
    batch_shape = row_count, STEPS_PER_CALL, recipe.generator.max_history
    batch = Batch(*(spec(batch_shape, dtype) for dtype in (*[np.int32] * 4, np.uint32, bool)))
    seconds = spec(batch_shape, np.float32)
    batch = batch._replace(columns={"gap": seconds}, elapsed=seconds, times=seconds)
    state, frozen, catalogue = arguments
    jitted = jit_with_sharding(loop_over_steps, mesh, static=1, donate_first=True)
    return jitted.trace(step, state, StepInputs(frozen, catalogue, objective), np.int32(1), batch)


def measure_costs(traced: jax.stages.Traced) -> DeviceCosts:
    compiled = traced.lower().compile()
    memory = compiled.memory_analysis()
    collective_bytes = sum(map(_count_bytes, _COLLECTIVE_PATTERN.findall(compiled.as_text())))
    return DeviceCosts(memory.argument_size_in_bytes, memory.temp_size_in_bytes, collective_bytes)


def _count_bytes(hlo_type: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dimensions.split(","))))
        for bits, dimensions in _ARRAY_TYPE_PATTERN.findall(hlo_type)
    )
