"""A counter hash: random bits that depend on no array layout, on the host or a device."""

import numpy as np
lazy from jaxtyping import Array  # It imports JAX, which `prepare` does not need.


def mix_bits[Bits: (Array, np.ndarray)](bits: Bits) -> Bits:
    """Apply MurmurHash3's finalizer to uint32 values."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
