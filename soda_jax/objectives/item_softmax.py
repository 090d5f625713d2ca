"""A softmax over items, in addition to the one over codes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from soda_jax.errors import require
from soda_jax.kernels.distributions import compute_cross_entropy
from soda_jax.kernels.matmul import compute_inner_products
from soda_jax.kernels.reductions import reduce_row_sum
from soda_jax.objectives.forward import Forward, Loss, masked_mean


def compute_strata_edges(item_count: int, max_strata: int) -> Int[np.ndarray, " stratum+1"]:
    """Partition the popularity ranks into intervals that widen towards the tail.

    >>> compute_strata_edges(20, 4).tolist(), compute_strata_edges(3, 4).tolist()
    ([0, 1, 4, 9, 20], [0, 1, 2, 3])
    """
    stratum_count = min(item_count, max_strata)
    edges = np.arange(stratum_count + 1)
    return edges + ((item_count - stratum_count) * (edges / stratum_count) ** 3).astype(int)


class ItemSoftmax(Loss):
    """Cross-entropy of the next item, over the item head's cosines divided by `temperature`.

    In a catalogue of up to `negatives` items the softmax is exact. In a larger one, each step draws
    one item from each of `negatives` strata and weights it by the stratum's size, which is an
    unbiased estimate of the denominator.
    """

    weight: float = 0.33
    temperature: float = 0.07
    negatives: int = struct.field(pytree_node=False, default=2048)

    needs = ("item_head",)

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        model, catalogue, targets = forward.model, forward.catalogue, forward.targets
        assert catalogue.popularity is not None
        edges = compute_strata_edges(len(catalogue.ids), self.negatives)
        ranks = jax.random.randint(forward.key, (len(edges) - 1,), edges[:-1], edges[1:])
        negatives = catalogue.popularity.items[ranks]

        queries = model.compute_item_queries(forward.context).reshape(len(targets), -1)
        queries /= self.temperature
        # The two site names seed dropout masks; renaming one would change a resumed run.
        keys = model.compute_item_keys(catalogue, targets, forward.dropout.fold_in("own"))
        positive_logits = reduce_row_sum(queries * keys)[:, 0]
        keys = model.compute_item_keys(catalogue, negatives, forward.dropout.fold_in("drawn"))
        logits = compute_inner_products(queries, keys, model.precision)
        logits += np.log(np.diff(edges), dtype=np.float32)
        logits = jnp.where(negatives == targets[:, None], -1e10, logits)
        _, log_sum = compute_cross_entropy(logits, jnp.zeros_like(targets))
        return masked_mean(jax.nn.softplus(log_sum - positive_logits), forward.real)

    def check_settings(self) -> None:
        require(
            self.temperature > 0 and self.negatives > 0,
            f"ItemSoftmax has temperature={self.temperature} and negatives={self.negatives}; "
            "set both above 0.",
        )
