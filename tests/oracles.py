"""Reference implementations in NumPy float64, which share no code with the library."""

import numpy as np
from scipy.special import log_softmax, logsumexp


def iterate_residuals(vector, codebooks):
    """Yield the residual, the squared distances and the nearest code per level."""
    vector = np.float64(vector)
    for codebook in np.float64(codebooks):
        distances = ((vector - codebook) ** 2).sum(axis=1)
        yield vector, distances, distances.argmin()
        vector = vector - codebook[distances.argmin()]


def compute_soft_assignments(vectors, codebooks, tau):
    """Return `log softmax(-distances / tau)`, indexed by vector, level and code."""
    return np.array(
        [
            [
                log_softmax(-distances / tau)
                for _, distances, _ in iterate_residuals(vector, codebooks)
            ]
            for vector in vectors
        ]
    )


def compute_kl(log_p, log_q):
    return (np.exp(log_p) * (log_p - log_q)).sum(axis=-1)


def compute_leave_one_out_mean(log_p, groups, row_mask, row):
    """Return the log of the mean of `p` over the rows in `row_mask` outside the group of `row`."""
    other_mask = row_mask & (groups != groups[row])
    return logsumexp(np.float64(log_p[other_mask]), axis=0) - np.log(other_mask.sum())


def compute_soda_loss(
    history_latents, target_latents, codebooks, users, row_mask, tau, beta, negative=True
):
    history = compute_soft_assignments(history_latents, codebooks, tau)
    target = compute_soft_assignments(target_latents, codebooks, tau)

    def compute_similarity(log_p, log_q):
        return -np.mean(compute_kl(log_p, log_q) + compute_kl(log_q, log_p)) / 2

    margins = [
        compute_similarity(history[row], target[row])
        - negative
        * compute_similarity(compute_leave_one_out_mean(history, users, row_mask, row), target[row])
        for row in np.flatnonzero(row_mask)
    ]
    return np.mean(np.logaddexp(0, -beta * np.array(margins)))


def apply_mlp(arrays, name, x):
    """Apply the `Mlp` whose weights are in `arrays` under the path `name`."""
    layer_count = sum(key.startswith(f"{name}.") for key in arrays) // 2
    for index in range(layer_count):
        x = np.maximum(x, 0) if index else np.float64(x)
        x = x @ arrays[f"{name}.layers.{index}.kernel"] + arrays[f"{name}.layers.{index}.bias"]
    return x


def compute_directional_derivative(function, point, direction, step=1e-7):
    """Return the directional derivative of `function` by central differences."""
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def compute_sinkhorn_plan(distances, epsilon=0.003):
    distances = np.float64(distances)
    midpoint, half_range = (distances.max() + distances.min()) / 2, np.ptp(distances) / 2
    plan = np.exp(-(distances - midpoint) / half_range / epsilon)
    for _ in range(50):
        plan /= plan.sum(axis=1, keepdims=True) * plan.shape[0]
        plan /= plan.sum(axis=0, keepdims=True) * plan.shape[1]
    return plan


def compute_codes(latents, codebooks):
    return np.array(
        [[code for *_, code in iterate_residuals(latent, codebooks)] for latent in latents]
    )


def sum_codewords(codes, codebooks):
    return np.float64(codebooks)[np.arange(codes.shape[1]), codes].sum(axis=1)


def compute_in_batch_loss(scores):
    return -np.mean(np.diag(log_softmax(scores, axis=1)))
