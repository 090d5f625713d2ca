"""The dropout of item inputs, whose rate is a backbone's `item_dropout` and not the recipe's."""

import dataclasses
from typing import Any

from soda_jax.errors import require
from soda_jax.kernels.dropout import Dropout


def check_item_dropout(config: Any) -> None:
    """Check a numeric `config.item_dropout`. The recipe checks its type."""
    rate = config.item_dropout
    require(
        not isinstance(rate, float | int) or 0 <= rate < 1,
        f"{type(config).__name__}.item_dropout is {rate}; set it from 0 to below 1.",
    )


def derive_item_dropout(dropout: Dropout, rate: float | None) -> Dropout:
    return dataclasses.replace(dropout.fold_in("items"), rate=rate) if rate else Dropout()
