"""Sampling without replacement by the Gumbel top-k trick, on the host or a device."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from soda_jax.kernels.hashing import mix_bits


class Sampling(NamedTuple):
    temperature: float
    seed: np.uint32


def create_sampling(temperature: float, seed: int) -> Sampling | None:
    """Return None at a temperature of 0, which ranks instead of sampling."""
    return Sampling(float(temperature), np.uint32(seed)) if temperature else None


def compute_gumbel_noise(
    seed: np.uint32, requests: Int[Any, " row"], keys: Int[Any, "#row *key"]
) -> Float[Any, "row *key"]:
    """Return standard Gumbel noise that is a function of `(seed, request, key)` alone."""
    xp = requests.__array_namespace__()
    requests = requests.astype(np.uint32).reshape(-1, *[1] * (keys.ndim - 1))
    streams = mix_bits(mix_bits(xp.full_like(requests, seed)) + requests)
    bits = mix_bits(streams + mix_bits(~keys.astype(np.uint32)))
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-23
    return -xp.log(-xp.log(uniform))


def perturb_scores(
    scores: Float[Any, "row *candidate"],
    items: Int[Any, "row *candidate"],
    requests: Int[Any, " row"],
    sampling: Sampling | None,
) -> Float[Any, "row *candidate"]:
    """Return `scores + temperature * noise`, whose descending order is that of the draws."""
    if not sampling:
        return scores
    return scores + sampling.temperature * compute_gumbel_noise(sampling.seed, requests, items)


def sample_top_k_indices(
    scores: Float[Any, "row candidate"],
    items: Int[Any, "row candidate"],
    requests: Int[Any, " row"],
    sampling: Sampling | None,
    k: int,
) -> Int[Any, "row k"]:
    """Draw `k` candidates from `softmax(scores / temperature)`; without `sampling`, take the best.

    The noise is keyed by item, so drawing again from a superset of an earlier draw equals one
    draw from all the candidates.
    """
    scores = perturb_scores(scores, items, requests, sampling)
    if isinstance(scores, np.ndarray):
        return np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return jax.lax.top_k(scores, k)[1]
