"""The function that turns a candidate's features into its score, and its fit to targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from soda_jax.kernels.hashing import mix_bits

type MixerRecord = dict[str, list[Any]]

FOLD_COUNT = 4
# A prior standard deviation of 0.5: a few hundred users move the weights, and a few do not.
L2_PENALTY = 4.0
_STEP_RANGE, _ROWS_PER_STEP = (50, 300), 3
_BATCH_SIZE, _LEARNING_RATE = 64, 0.05
_MIN_FEATURE_SCALE = 0.3
_MAX_STATISTICS_ROWS = 1024


class Candidates(NamedTuple):
    items: Int[Any, "user candidate"]
    """Distinct, with -1 for removed candidates."""
    features: Float[Any, "user feature candidate"]


class Mixer(NamedTuple):
    """`score = weights @ x + outputs @ relu(kernel @ x + bias)`, for a feature vector `x`.

    The hidden layer, whose width may be 0, lets a feature's weight depend on the others.
    """

    weights: Float[Any, " feature"]
    kernel: Float[Any, "hidden feature"]
    bias: Float[Any, " hidden"]
    outputs: Float[Any, " hidden"]

    @classmethod
    def from_weights(cls, weights: Sequence[float], width: int = 0) -> Mixer:
        """Return a linear mixer, whose hidden units have no effect."""
        kernel, zeros = np.zeros((width, len(weights)), np.float32), np.zeros(width, np.float32)
        return cls(np.array(weights, np.float32), kernel, zeros, zeros)

    @classmethod
    def from_json(cls, record: MixerRecord) -> Mixer:
        mixer = cls(**{name: np.array(values, np.float32) for name, values in record.items()})
        return mixer._replace(kernel=mixer.kernel.reshape(len(mixer.bias), len(mixer.weights)))

    def to_json(self) -> MixerRecord:
        return {name: array.tolist() for name, array in self._asdict().items()}

    def compute_scores(self, candidates: Candidates) -> Float[Any, "user candidate"]:
        """Score on the host or under `jit`. Padding gets a large negative score."""
        features = candidates.features
        array_module = np if isinstance(features, np.ndarray) else jnp
        # An accelerator would otherwise round the operands of the products.
        with jax.default_matmul_precision("highest"):
            hidden = array_module.maximum(self.kernel @ features + self.bias[:, None], 0)
            scores = self.weights @ features + self.outputs @ hidden
        return array_module.where(candidates.items >= 0, scores, -1e30)

    def attribute_scores(
        self, features: Float[np.ndarray, "feature item"], baseline: Float[np.ndarray, " feature"]
    ) -> Float[np.ndarray, "feature item"]:
        """Return the integrated gradients, which sum to `score(features) - score(baseline)`."""
        differences = features - baseline[:, None].astype(float)
        starts, steps = (self.kernel @ baseline + self.bias)[:, None], self.kernel @ differences
        # The fraction of the straight path on which each hidden unit is active.
        active_fractions = np.divide(
            np.maximum(starts + steps, 0) - np.maximum(starts, 0),
            steps,
            out=np.ones_like(steps) * (starts > 0),
            where=np.abs(steps) > 1e-9,
        )
        hidden_gradients = self.kernel.T @ (self.outputs[:, None] * active_fractions)
        return (self.weights[:, None] + hidden_gradients) * differences


def assign_folds[Hashes: (Array, np.ndarray)](user_hashes: Hashes) -> Hashes:
    """Return the index of the mixer that is not fitted on each user."""
    return (mix_bits(user_hashes) >> 16) % FOLD_COUNT


class _Problem(NamedTuple):
    """The optimizer's parameters apply to `(features - means) / scales`."""

    means: Float[np.ndarray, " feature"]
    scales: Float[np.ndarray, " feature"]
    priors: Float[np.ndarray, " feature"]
    penalty: np.float32
    """Per target."""

    def to_mixer(self, parameters: Mixer) -> Mixer:
        kernel = parameters.kernel / self.scales
        bias = parameters.bias - (kernel * self.means).sum(axis=1)
        return Mixer(parameters.weights / self.scales, kernel, bias, parameters.outputs)


@jax.jit
def _run_step(
    parameters: Mixer,
    state: optax.OptState,
    learning_rate: np.float32,
    problem: _Problem,
    batch: Candidates,
    labels: Float[np.ndarray, "target candidate"],
) -> tuple[Mixer, optax.OptState]:
    def compute_loss(parameters: Mixer) -> Float[Array, ""]:
        mixer = problem.to_mixer(parameters)
        loss = -jnp.sum(labels * jax.nn.log_softmax(mixer.compute_scores(batch))) / len(labels)
        offsets = mixer.weights - problem.priors, parameters.kernel, parameters.outputs
        return loss + problem.penalty * sum(jnp.sum(x**2) for x in offsets) / 2

    updates, state = optax.adam(learning_rate).update(jax.grad(compute_loss)(parameters), state)
    return optax.apply_updates(parameters, updates), state


def fit_mixer(
    candidates: Candidates,
    labels: Float[np.ndarray, "target candidate"],
    target_mask: Bool[np.ndarray, " target"],
    priors: Float[np.ndarray, " feature"],
    width: int,
    rng: np.random.Generator,
) -> Mixer:
    """Minimize `-sum(labels * log softmax(scores)) + L2_PENALTY * |parameters - priors|^2 / 2`.

    The sum is over `target_mask`. The prior of the hidden layer's `width` units is 0.
    """
    totals = labels.sum(axis=1, dtype=np.float64) * target_mask
    if not totals.any():
        return Mixer.from_weights(priors.tolist(), width)
    step_count = np.clip(np.count_nonzero(totals) // _ROWS_PER_STEP, *_STEP_RANGE)
    # Drawing rows in proportion to their weight gives every row of a batch the same weight.
    batches = rng.choice(len(labels), (step_count, _BATCH_SIZE), p=totals / totals.sum())
    sample = batches.ravel()[:_MAX_STATISTICS_ROWS]
    values = candidates.features[sample].swapaxes(1, 2)[candidates.items[sample] >= 0]
    scales = np.maximum(values.std(axis=0), _MIN_FEATURE_SCALE)
    problem = _Problem(values.mean(axis=0), scales, priors, np.float32(L2_PENALTY / totals.sum()))

    kernel = rng.standard_normal((width, len(priors)), np.float32) / len(priors) ** 0.5
    parameters = Mixer(priors * scales, kernel, *np.zeros((2, width), np.float32))
    # Adam starts from zeros, which JAX would create with one compiled program per shape.
    abstract_state = jax.eval_shape(optax.adam(_LEARNING_RATE).init, parameters)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract_state)
    for step, rows in enumerate(batches):
        rate = np.float32(_LEARNING_RATE * np.cos(np.pi / 2 * step / step_count) ** 2)
        batch = Candidates(candidates.items[rows], candidates.features[rows])
        batch_labels = (labels[rows] / totals[rows, None]).astype(np.float32)
        parameters, state = _run_step(parameters, state, rate, problem, batch, batch_labels)
    return problem.to_mixer(jax.device_get(parameters))


def rank_candidates(candidates: Candidates, *mixers: Mixer) -> Int[np.ndarray, "user rank"]:
    scores = sum(mixer.compute_scores(candidates) for mixer in mixers)
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(candidates.items, order, axis=1)
