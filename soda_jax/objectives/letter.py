"""LETTER (Wang et al., 2024, arXiv:2405.07314). Its ranking loss is `NextItem.temperature`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from soda_jax.errors import require
from soda_jax.kernels.distributions import compute_in_batch_cross_entropy
from soda_jax.kernels.kmeans import cluster_codewords
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import log_softmax
from soda_jax.objectives.forward import Forward, Loss, masked_mean
from soda_jax.tokenization.residual_quantizer import ResidualQuantizer


class CollaborativeRegularizer(Loss):
    """`-log softmax_j(q_i . h_j)[i]` over the batch's distinct targets.

    `q` is an item's quantized latent and `h` its SASRec embedding. It trains only the encoder.
    """

    weight: float = 2.0

    needs = ("quantization", "collaborative")

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        assert forward.catalogue.collaborative is not None
        embeddings, mask = forward.catalogue.collaborative[forward.targets], forward.distinct_mask
        latents = forward.quantization.latents
        scores = compute_inner_products(latents, embeddings, forward.tokenizer_precision)
        return masked_mean(compute_in_batch_cross_entropy(scores, mask), mask)


class DiversityRegularizer(Loss):
    """`-log softmax_(k != c)(e_c . e_k)[k+]`, as a mean over levels and distinct targets.

    `c` is an item's code and `k+` a random other code of its cluster. It trains only codebooks.
    """

    weight: float = 1e-4
    clusters: Int[Array, "level code"] | None = None
    """Recomputed before every epoch."""

    needs = ("quantization", "codebooks")

    def prepare_epoch(
        self, codebooks: Float[Array, "level code dim"] | None, key: PRNGKeyArray
    ) -> Loss:
        return self.replace(clusters=cluster_codewords(codebooks, key))

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        assert self.clusters is not None and isinstance(forward.tokenizer, ResidualQuantizer)
        codebooks, codes = forward.tokenizer.codebooks[...], forward.quantization.codes.T
        keys = jax.random.split(forward.key, len(codebooks))
        losses = jax.vmap(_compute_diversity_loss)(codebooks, self.clusters, codes, keys)
        return masked_mean(jnp.mean(losses, axis=0), forward.distinct_mask)

    def check_settings(self) -> None:
        require(self.clusters is None, "DiversityRegularizer.clusters is computed; do not set it.")


def _compute_diversity_loss(
    codebook: Float[Array, "code dim"],
    clusters: Int[Array, " code"],
    codes: Int[Array, " target"],
    key: PRNGKeyArray,
) -> Float[Array, " target"]:
    """The softmax depends only on the code, so it is computed per code instead of per item."""
    diagonal = jnp.eye(len(codebook), dtype=bool)
    log_p = log_softmax(jnp.where(diagonal, -1e10, codebook @ codebook.T))
    positive_mask = (clusters[:, None] == clusters) & ~diagonal
    cumulative_counts = jnp.cumsum(positive_mask, axis=1)[codes]
    draws = jax.random.randint(key, codes.shape, 0, cumulative_counts[:, -1])
    positives = jnp.sum(cumulative_counts <= draws[:, None], axis=1)
    return -log_p[codes, positives]
