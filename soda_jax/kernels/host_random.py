"""NumPy generators from JAX keys. Sampling on the host compiles nothing."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray


def create_host_rng(key: PRNGKeyArray) -> np.random.Generator:
    """Return a generator that depends only on `key`: a typed or raw key that is not traced."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
