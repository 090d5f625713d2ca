"""Validates and applies a request to withdraw or restore items."""

from collections.abc import Sequence

import numpy as np

from soda_jax.errors import require
from soda_jax.inference.item_id_map import ItemIdMap
from soda_jax.runs.changes import CatalogueChanges


def change_withdrawals(
    changes: CatalogueChanges,
    id_map: ItemIdMap,
    trained_count: int,
    withdraw: Sequence[str],
    restore: Sequence[str],
) -> CatalogueChanges:
    to_withdraw = id_map.get_indices(withdraw, "`withdraw`")
    to_restore = id_map.get_indices(restore, "`restore`")
    require(
        set(to_withdraw).isdisjoint(to_restore),
        "An item is in both `withdraw` and `restore`; keep it in one.",
    )
    withdrawn = np.setdiff1d(np.append(changes.withdrawn, to_withdraw), to_restore)
    require(
        np.sum(withdrawn < trained_count) < trained_count,
        "That would withdraw every item that the run was trained on; train a new run instead.",
    )
    return changes._replace(withdrawn=withdrawn.astype(np.int32))
