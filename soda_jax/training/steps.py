"""The two jitted steps. Each updates one model and only reads the other."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from soda_jax.config.schedule import Phase
from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.objectives.forward import Forward, Loss
from soda_jax.optimizers.base import Optimizer
from soda_jax.tokenization.tokenizer import Tokenizer

type StepMetrics = dict[str, Float[Array, ""]]


class Objective(struct.PyTreeNode):
    """The hyperparameters of a phase, as the traced argument of a step."""

    losses: tuple[Loss, ...]
    optimizer: Optimizer
    step_count: int
    seed: np.uint32
    stage: int
    dropout_rate: float
    microbatches: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def from_phase(
        cls,
        phase: Phase,
        step_count: int,
        dropout_rate: float = 0.0,
        microbatches: int = 1,
        seed: int = 0,
        stage: int = 0,
    ) -> Objective:
        # Without the cast, a weight of 1 and one of 1.0 would be compiled separately.
        losses, optimizer = jax.tree.map(float, (phase.active_losses, phase.optimizer))
        rate = float(dropout_rate)
        return cls(losses, optimizer, step_count, np.uint32(seed), stage, rate, microbatches)

    def get_step_key(self, step: Int[Array, ""]) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.seed), self.stage), step)


@struct.dataclass
class TrainState[Module: nnx.Module]:
    weights: Weights[Module]
    optimizer_state: optax.OptState
    step: Int[Array, ""]

    def get_final_weights(self, optimizer: Optimizer) -> Weights[Module]:
        arrays = optimizer.get_final_weights(self.weights.parameters, self.optimizer_state)
        return self.weights.replace_arrays(arrays)


@jax.jit
def copy_arrays[Tree](tree: Tree) -> Tree:
    """Copy arrays that have to outlive a step, which donates its state."""
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def create_train_state[Module: nnx.Module](
    weights: Weights[Module], optimizer: Optimizer
) -> TrainState[Module]:
    step = jnp.zeros((), jnp.int32)
    optimizer_state = optimizer.create_transformation(step, step + 1).init(weights.parameters)
    return TrainState(copy_arrays(weights), optimizer_state, step)


def _accumulate_gradients[Tree](
    compute_gradients: Callable[[Batch, PRNGKeyArray], Tree],
    batch: Batch,
    key: PRNGKeyArray,
    microbatches: int,
) -> Tree:
    """Return the mean over the targets, computed one microbatch at a time."""
    if microbatches == 1:
        return compute_gradients(batch, key)
    # Strided rows stay on their devices, and give the same microbatches on any mesh.
    stacked = jax.tree.map(
        lambda x: x.reshape(-1, microbatches, *x.shape[1:]).swapaxes(0, 1), batch
    )
    inputs = stacked, jax.random.split(key, microbatches)

    def add_microbatch(total: Tree, microbatch: tuple[Batch, PRNGKeyArray]) -> tuple[Tree, None]:
        weight = jnp.sum(microbatch[0].target_mask) / jnp.sum(batch.target_mask)
        return optax.tree.add_scale(total, weight, compute_gradients(*microbatch)), None

    shapes = jax.eval_shape(compute_gradients, *jax.tree.map(lambda x: x[0], inputs))
    return jax.lax.scan(add_microbatch, optax.tree.zeros_like(shapes), inputs)[0]


def _update_state[Module: nnx.Module](
    state: TrainState[Module],
    objective: Objective,
    batch: Batch,
    create_forward: Callable[[Module, Batch, PRNGKeyArray], Forward],
) -> tuple[TrainState[Module], StepMetrics]:
    def compute_loss(
        arrays: dict[str, Array], batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, StepMetrics]:
        forward = create_forward(state.weights.replace_arrays(arrays).to_module(), batch, key)
        loss, metrics = jnp.zeros(()), {}
        for term in objective.losses:
            with jax.named_scope(term.name):
                metrics[term.name] = term(forward)
                diagnostics = term.compute_diagnostics(forward)
            metrics |= {f"{term.name}_{name}": value for name, value in diagnostics.items()}
            has_started = state.step >= term.start * objective.step_count
            loss += jnp.where(has_started, term.weight, 0) * metrics[term.name]
        return loss, {"loss": loss, **metrics}

    arrays, key = state.weights.parameters, objective.get_step_key(state.step)
    compute_gradients = functools.partial(jax.grad(compute_loss, has_aux=True), arrays)
    gradients, metrics = _accumulate_gradients(
        compute_gradients, batch, key, objective.microbatches
    )
    step_count = jnp.asarray(objective.step_count)
    transformation = objective.optimizer.create_transformation(state.step, step_count)
    updates, optimizer_state = transformation.update(gradients, state.optimizer_state, arrays)
    weights = state.weights.replace_arrays(optax.apply_updates(arrays, updates))
    metrics["examples"] = jnp.sum(batch.target_mask)
    return TrainState(weights, optimizer_state, state.step + 1), metrics


def run_tokenizer_step(
    state: TrainState[Tokenizer],
    model: Weights[SequenceModel] | None,
    catalogue: Catalogue,
    objective: Objective,
    batch: Batch,
) -> tuple[TrainState[Tokenizer], StepMetrics]:
    """`model` is None unless a loss reads it."""

    def create_forward(tokenizer: Tokenizer, batch: Batch, key: PRNGKeyArray) -> Forward:
        uncached = catalogue._replace(latents=None)  # The gradient has to reach the encoder.
        frozen = model.to_module() if model else None
        return Forward(tokenizer, frozen, uncached, batch, Dropout(), key)

    return _update_state(state, objective, batch, create_forward)


def reads_histories(
    tokenizer: Weights[Tokenizer],
    model: Weights[SequenceModel],
    catalogue: Catalogue,
    objective: Objective,
    batch: Batch,
) -> bool:
    """Return whether a tokenizer's losses read the model, or anything of a batch but targets."""
    target_fields = "targets", "users", "target_mask"
    histories = {name: x for name, x in batch._asdict().items() if name not in target_fields}

    def compute_terms(optional_inputs: Any, tokenizer: Any, *inputs: Any) -> Any:
        (model, histories), (catalogue, losses) = optional_inputs, inputs
        full_batch = jax.tree.map(jnp.asarray, batch)._replace(**histories)
        forward = Forward(tokenizer.to_module(), model.to_module(), catalogue, full_batch)
        return [(term(forward), term.compute_diagnostics(forward)) for term in losses]

    trace = jax.make_jaxpr(compute_terms)
    jaxpr = trace((model, histories), tokenizer, catalogue, objective.losses).jaxpr
    used = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    return not used.isdisjoint(map(id, jaxpr.invars[: len(jax.tree.leaves((model, histories)))]))


def run_recommender_step(
    state: TrainState[SequenceModel],
    tokenizer: Weights[Tokenizer] | None,
    catalogue: Catalogue,
    objective: Objective,
    batch: Batch,
) -> tuple[TrainState[SequenceModel], StepMetrics]:
    """`tokenizer` is None for a backbone without semantic IDs."""

    def create_forward(model: SequenceModel, batch: Batch, key: PRNGKeyArray) -> Forward:
        dropout = Dropout.from_key(objective.dropout_rate, key)
        frozen = tokenizer.to_module() if tokenizer else None
        return Forward(frozen, model, catalogue, batch, dropout, key)

    return _update_state(state, objective, batch, create_forward)
