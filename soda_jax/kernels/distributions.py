"""Divergences and means of distributions, computed in log space to avoid underflow."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Integer

from soda_jax.kernels.grouping import Groups
from soda_jax.kernels.reductions import reduce_row_max, reduce_row_sum

# A finite substitute for -inf, so that differences and gradients remain finite.
_LOG_ZERO = -1e30
# 2 MB, which devices exchange once in each pass.
_GROUP_TABLE_ENTRIES = 2**19


@jax.custom_vjp
def compute_cross_entropy(
    logits: Float[Array, "*batch label"], labels: Int[Array, " *batch"]
) -> tuple[Float[Array, " *batch"], Float[Array, " *batch"]]:
    """Return `-log softmax(logits)[labels]` and `logsumexp(logits)`.

    The custom VJP reads `logits` once and saves no other residual of that size.
    """
    max_logit = reduce_row_max(logits)
    log_sum = jnp.log(reduce_row_sum(jnp.exp(logits - max_logit)))
    label_logit = jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")
    return (log_sum + (max_logit - label_logit))[..., 0], (log_sum + max_logit)[..., 0]


def _compute_cross_entropy_forward(logits: Array, labels: Array) -> tuple[Any, Any]:
    outputs = compute_cross_entropy(logits, labels)
    return outputs, (logits, labels, outputs[1])


def _compute_cross_entropy_backward(
    residuals: Any, cotangents: tuple[Array, Array]
) -> tuple[Array, None]:
    logits, labels, log_z = residuals
    loss_cotangent, log_z_cotangent = (cotangent[..., None] for cotangent in cotangents)
    label_term = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), loss_cotangent, 0)
    probabilities = jnp.exp(logits - log_z[..., None])
    return probabilities * (loss_cotangent + log_z_cotangent) - label_term, None


compute_cross_entropy.defvjp(_compute_cross_entropy_forward, _compute_cross_entropy_backward)


def compute_in_batch_cross_entropy(
    scores: Float[Array, "batch batch"], column_mask: Bool[Array, " batch"]
) -> Float[Array, " batch"]:
    """Return `-log softmax_j(scores[i, j])[i]` over the columns in `column_mask`."""
    return compute_cross_entropy(jnp.where(column_mask, scores, -1e10), jnp.arange(len(scores)))[0]


def compute_entropy_bits(log_p: Float[Array, "*batch code"]) -> Float[Array, " *batch"]:
    return -reduce_row_sum(jnp.exp(log_p) * log_p)[..., 0] / jnp.log(2)


@jax.jit
def compute_symmetric_kl(
    log_p: Float[Array, "*batch code"], log_q: Float[Array, "*batch code"]
) -> Float[Array, " *batch"]:
    """Return `(KL(p||q) + KL(q||p)) / 2`, which equals `sum((p - q) (log p - log q)) / 2`.

    >>> log_p, log_q = jnp.log(jnp.array([[0.8, 0.2], [0.2, 0.8]]))
    >>> round(float(compute_symmetric_kl(log_p, log_q)), 4)
    0.8318
    """
    return reduce_row_sum((jnp.exp(log_p) - jnp.exp(log_q)) * (log_p - log_q))[..., 0] / 2


@jax.jit
def compute_leave_one_out_mean(
    log_p: Float[Array, "target code"],
    keys: Integer[Array, "row row_target"],
    target_mask: Bool[Array, " target"],
) -> tuple[Float[Array, "target code"], Bool[Array, " target"]]:
    """Return, per target, the log of the mean of `p` over the unmasked targets with other keys.

    Also returns the mask of targets for which that mean is defined. Others are 0. `keys` has the
    batch's rows, which `Groups` needs; the other arrays have them flattened.

    Subtracting a group's sum from the total cancels catastrophically if the group holds nearly all
    of a code's mass. Only the dominant group, which has the code's largest entry, can do so, and
    it is therefore summed separately.

    >>> p, keys = jnp.array([[1.0], [0.5], [0.25]]), jnp.array([[7, 8, 8]])
    >>> mean, _ = compute_leave_one_out_mean(jnp.log(p), keys, jnp.ones(3, bool))
    >>> [round(value, 3) for value in jnp.exp(mean[:, 0]).tolist()]
    [0.375, 1.0, 1.0]
    """
    table_size = max(_GROUP_TABLE_ENTRIES // log_p.shape[1], 1)
    groups = Groups.from_keys(keys, target_mask.reshape(keys.shape), table_size)

    def sum_within_group(values: Array) -> Array:
        rows = values.reshape(*keys.shape, *values.shape[1:])
        return groups.sum_within_groups(rows).reshape(values.shape)

    other_count = jnp.sum(target_mask) - sum_within_group(target_mask.astype(jnp.int32))
    group_ids = groups.get_ids().astype(jnp.float32).reshape(-1, 1)

    log_p = jnp.where(target_mask[:, None], log_p, _LOG_ZERO)
    detached = jax.lax.stop_gradient(log_p)
    dominant_max = jnp.max(detached, axis=0)
    is_dominant = group_ids == jnp.max(jnp.where(detached >= dominant_max, group_ids, 0), axis=0)
    remainder_max = jnp.max(jnp.where(is_dominant, _LOG_ZERO, detached), axis=0)

    scaled = jnp.exp(log_p - jnp.where(is_dominant, dominant_max, remainder_max))
    group_sum = sum_within_group(scaled)
    dominant_sum = jnp.sum(jnp.where(is_dominant, scaled, 0), axis=0)
    remainder_sum = jnp.sum(jnp.where(is_dominant, 0, scaled), axis=0)
    other_sum = jnp.where(
        is_dominant,
        remainder_sum,
        dominant_sum + jnp.exp(remainder_max - dominant_max) * (remainder_sum - group_sum),
    )

    defined_mask = target_mask & (other_count > 0)
    mean = jnp.where(defined_mask[:, None], other_sum, 1) / jnp.maximum(other_count, 1)[:, None]
    log_mean = jnp.where(is_dominant, remainder_max, dominant_max) + jnp.log(mean)
    return jnp.where(defined_mask[:, None], log_mean, 0), defined_mask
