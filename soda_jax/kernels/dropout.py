"""Dropout from a counter-based hash, which XLA fuses into adjacent operations at little cost."""

import dataclasses
import math
import zlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PRNGKeyArray, UInt32

from soda_jax.kernels.hashing import mix_bits


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Apply inverted dropout with a mask that is a pure function of a seed and the position.

    `Dropout()` is the identity, for inference. An instance is stateless, so two calls on the same
    shape apply the same mask: derive an instance with `fold_in` for every call site. Masks do not
    depend on the sharding.

    Args:
        rate: Probability of zeroing an element, in [0, 1). It may be traced.
        seed: Seed of the hash, or None to disable dropout.
        groups: Group ID per position, broadcastable to the input's shape without its last axis.
            Positions with the same ID share a mask, as the tokens of one example do in T5X. With
            None, all positions have independent masks.

    Example:
        >>> dropout = Dropout.from_key(0.5, jax.random.key(0))
        >>> jnp.unique(dropout.fold_in("hidden")(jnp.ones((4, 8)))).tolist()
        [0.0, 2.0]
    """

    rate: Float[Array, ""] | float = 0.0
    seed: UInt32[Array, ""] | None = None
    groups: Integer[Array, "..."] | None = None

    @classmethod
    def from_key(cls, rate: Float[Array, ""] | float, key: PRNGKeyArray) -> Dropout:
        """Create a seeded instance.

        Args:
            rate: Probability of zeroing an element.
            key: PRNG key from which the seed is drawn. Use a new key for every step.

        Returns:
            An instance without `groups`.
        """
        return cls(rate, jax.random.bits(key, dtype=jnp.uint32))

    def fold_in(self, site: str | int) -> Dropout:
        """Derive an instance with independent masks for one call site.

        Args:
            site: A name or layer index, unique among the sites derived from this instance.

        Returns:
            A copy with a new seed, or this instance if dropout is disabled.
        """
        if self.seed is None:
            return self
        salt = jnp.uint32(zlib.crc32(str(site).encode()))
        return dataclasses.replace(self, seed=mix_bits(self.seed + salt))

    def share_across(self, groups: Integer[Array, "..."] | None) -> Dropout:
        """Set which positions share a mask.

        Args:
            groups: Group ID per position, or None for independent masks.

        Returns:
            A copy with `groups` replaced.
        """
        return dataclasses.replace(self, groups=groups)

    def __call__(self, x: Float[Array, "*position feature"]) -> Float[Array, "*position feature"]:
        """Apply dropout.

        Args:
            x: Activations, with features on the last axis.

        Returns:
            `x` with elements zeroed with probability `rate` and the others divided by `1 - rate`.
        """
        if self.seed is None:
            return x
        *position_shape, width = x.shape
        groups = (
            jnp.arange(math.prod(position_shape)).reshape(position_shape)
            if self.groups is None
            else self.groups
        )
        counter = groups.astype(jnp.uint32)[..., None] * width + jnp.arange(width, dtype=jnp.uint32)
        threshold = (jnp.float32(self.rate) * 2.0**32).astype(jnp.uint32)
        return x * jnp.where(mix_bits(counter ^ self.seed) >= threshold, 1 / (1 - self.rate), 0)
