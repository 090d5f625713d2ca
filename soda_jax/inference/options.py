"""The options of a recommendation request, and their defaults for every front end."""

import dataclasses
import math
from collections.abc import Sequence

from soda_jax.errors import require
from soda_jax.inference.conditions import parse_condition


@dataclasses.dataclass(frozen=True)
class Options:
    """How to recommend.

    Attributes:
        k: The number of items to return.
        exclude_seen: Whether the history's items are excluded. By default, whichever scored
            better on the run's validation split.
        temperature: Above 0, items are sampled, more uniformly the higher it is.
        seed: Of the sampling.
        allow: If given, no other item is recommended.
        block: Items that are not recommended.
        skip_unknown: Whether ids that the run does not know are ignored instead of rejected.
        filter: Conditions on item attributes that must all hold, such as `"price<20"`.
        explain: Whether each result has `explanations`. They do not change its items.

    Raises:
        SodaError: If `k`, `temperature` or `seed` is out of range, or a condition is malformed.
    """

    k: int = 10
    exclude_seen: bool | None = None
    temperature: float = 0.0
    seed: int = 0
    allow: Sequence[str] | None = None
    block: Sequence[str] = ()
    skip_unknown: bool = False
    filter: Sequence[str] = ()
    explain: bool = False

    def __post_init__(self) -> None:
        require(self.k > 0, f"`k` is {self.k}; ask for 1 item or more.")
        require(
            0 <= self.temperature < math.inf, f"`temperature` is {self.temperature}; use 0 or more."
        )
        require(0 <= self.seed < 2**32, f"`seed` is {self.seed}; use one from 0 to 2^32 - 1.")
        require(
            not isinstance(self.filter, str), "`filter` is a string; give a list of conditions."
        )
        object.__setattr__(self, "filter", tuple(self.filter))
        for condition in self.filter:
            parse_condition(condition)
