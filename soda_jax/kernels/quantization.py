"""Hard and soft residual quantization."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from soda_jax.kernels.reductions import argmax_last_axis, log_softmax, reduce_row_max


class Quantized(NamedTuple):
    codes: Int[Array, "batch level"]
    residuals: Float[Array, "batch level dim"]
    """The input of every level. All levels propagate gradients to the quantized vectors."""
    codewords: Float[Array, "batch level dim"]
    """The selected codewords, which propagate gradients to the codebooks."""
    logits: Float[Array, "batch level code"]
    """`compute_codeword_logits` of the residuals."""


def compute_codeword_logits(
    vector: Float[Array, "*batch dim"], codebook: Float[Array, "code dim"]
) -> Float[Array, "*batch code"]:
    """Return `|vector|^2 - |vector - codeword|^2` for every codeword.

    Argmax and softmax are invariant to the offset from the negative squared distance. Not
    computing `|vector|^2` avoids its rounding error, which a low temperature would amplify.
    """
    products = jnp.matmul(vector, codebook.T, precision=jax.lax.Precision.HIGHEST)
    return 2 * products - jnp.sum(codebook**2, axis=-1)


def _quantize_vector(
    vector: Float[Array, " dim"], codebooks: Float[Array, "level code dim"]
) -> Quantized:
    levels = []
    for codebook in codebooks:
        logits = compute_codeword_logits(vector, codebook)
        code = argmax_last_axis(logits)
        levels.append((code, vector, codebook[code], logits))
        vector = vector - jax.lax.stop_gradient(codebook[code])
    return Quantized(*map(jnp.stack, zip(*levels, strict=True)))


@jax.jit
def quantize_residuals(
    vectors: Float[Array, "batch dim"], codebooks: Float[Array, "level code dim"]
) -> Quantized:
    """Select, at every level, the codeword nearest to the residual of the previous levels.

    >>> codebooks = jnp.array([[[0.0], [10.0]], [[-1.0], [1.0]]])
    >>> quantize_residuals(jnp.array([[9.0], [2.0]]), codebooks).codes.tolist()
    [[1, 0], [0, 1]]
    """
    return jax.vmap(_quantize_vector, in_axes=(0, None))(vectors, codebooks)


@jax.jit
def compute_soft_assignments(
    vectors: Float[Array, "batch dim"],
    codebooks: Float[Array, "level code dim"],
    temperature: Float[Array, ""] | float,
) -> Float[Array, "batch level code"]:
    """Return `log softmax_k(-|v_l - e_lk|^2 / temperature)` for the hard residuals `v_l`.

    >>> codebooks = jnp.array([[[-1.0], [1.0]]])
    >>> jnp.exp(compute_soft_assignments(jnp.zeros((1, 1)), codebooks, 1e-5)).tolist()
    [[[0.5, 0.5]]]
    """
    logits = quantize_residuals(vectors, codebooks).logits
    # Subtracting the maximum before dividing preserves the precision of the probable codes.
    return log_softmax((logits - reduce_row_max(logits)) / temperature)
