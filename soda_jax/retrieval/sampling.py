"""Turns beam search into sampling without replacement (Kool et al., 2019, arXiv:1903.06059)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from soda_jax.kernels.reductions import log_softmax, reduce_row_max


class SampledPrefixes(NamedTuple):
    log_p: Float[Array, "user *beam"]
    """Of each prefix, when codes are drawn from the tempered softmax over the unmasked ones."""
    perturbed: Float[Array, "user *beam"]
    """`log_p` plus Gumbel noise. The k highest are k draws without replacement, in order."""


def sample_children(
    parents: SampledPrefixes,
    log_p: Float[Array, "user beam child"],
    temperature: Float[Array, ""] | float,
    gumbel_noise: Float[Array, "user beam child"],
) -> SampledPrefixes:
    """Perturb the children, conditioned on the best one inheriting its parent's perturbed score.

    A masked child has a `log_p` of -inf.
    """
    child_mask = log_p > -jnp.inf
    tempered = jnp.where(child_mask, (log_p - reduce_row_max(log_p)) / temperature, -1e30)
    child_log_p = parents.log_p[..., None] + log_softmax(tempered)
    unconditioned = child_log_p + gumbel_noise
    log_gaps = jnp.log(-jnp.expm1(unconditioned - reduce_row_max(unconditioned))) - unconditioned
    perturbed = -jnp.logaddexp(-parents.perturbed[..., None], log_gaps)
    return SampledPrefixes(child_log_p, jnp.where(child_mask, perturbed, -jnp.inf))


def compute_sort_keys(
    leaves: SampledPrefixes,
    scores: Float[Array, "user beam"],
    temperature: Float[Array, ""] | float,
) -> Float[Array, "user beam"]:
    """Put `leaves.perturbed` on the scale of `scores + temperature * noise`.

    The leaves' probabilities sum to 1 over all eligible items. Their total on the scale of
    `exp(scores / temperature)` is estimated by the ratio of the two sums over the draws.
    """
    leaf_mask = scores > -jnp.inf
    score_total, leaf_total = (
        jax.nn.logsumexp(x, axis=1, keepdims=True, where=leaf_mask)
        for x in (scores / temperature, leaves.log_p)
    )
    keys = temperature * (leaves.perturbed + score_total - leaf_total)
    return jnp.where(leaf_mask, keys, -jnp.inf)
