"""An item-to-item matrix as a scorer's tables, whose rows can be gathered under `jit`."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from soda_jax.retrieval.scorers import Tables


def store_sparse_rows(matrix: sparse.csr_array) -> Tables:
    # Padding indexes the extra last entry.
    return {
        "starts": matrix.indptr.astype(np.int32),
        "items": np.concatenate([matrix.indices, [-1]], dtype=np.int32),
        "counts": np.concatenate([matrix.data, [0]], dtype=np.float32),
    }


def gather_sparse_rows(
    tables: Tables, rows: Int[Array, "user row"], max_length: int
) -> tuple[Int[Array, "user row entry"], Float[Array, "user row entry"]]:
    """Return the columns and values of `rows`, padded with -1 and 0. A row of -1 is empty."""
    rows = rows[..., None]
    indices = tables["starts"][rows] + jnp.arange(max_length)
    indices = jnp.where((rows >= 0) & (indices < tables["starts"][rows + 1]), indices, -1)
    return tables["items"][indices], tables["counts"][indices]
