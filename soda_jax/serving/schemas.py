"""The bodies of requests and responses, and their limits."""

import dataclasses
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictFloat,
    StrictInt,
    StrictStr,
    model_validator,
)
from pydantic_core import PydanticCustomError

from soda_jax.inference.history import History
from soda_jax.inference.options import Options
from soda_jax.inference.recommender import WIDE_BEAM

MAX_BODY_BYTES = 2**23
MAX_HISTORY_LENGTH, MAX_ALLOW_LENGTH, MAX_BLOCK_LENGTH = 3000, 100_000, 1000
MAX_FILTER_COUNT, MAX_FILTER_LENGTH = 16, 1000
_DEFAULT_OPTIONS = Options()
_OPTION_NAMES = {field.name for field in dataclasses.fields(Options)}

Id = Annotated[StrictStr | StrictInt, Field(union_mode="left_to_right")]
Time = StrictStr | StrictInt | StrictFloat


def _create_list_field(max_length: int, description: str, **default: Any) -> Any:
    # Without `fail_fast`, every invalid element would get an error object.
    return Field(max_length=max_length, description=description, fail_fast=True, **default)


class _ItemsRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, cache_strings="keys")

    k: int = Field(_DEFAULT_OPTIONS.k, ge=1, le=WIDE_BEAM)
    allow: list[Id] | None = _create_list_field(
        MAX_ALLOW_LENGTH, "Return only these items.", default=None
    )
    block: list[Id] = _create_list_field(MAX_BLOCK_LENGTH, "Exclude these items.", default=[])
    filter: list[Annotated[str, Field(max_length=MAX_FILTER_LENGTH)]] = _create_list_field(
        MAX_FILTER_COUNT,
        "Conditions on item attributes that must all hold, such as `category=Tea` or `price<20`.",
        default=[],
    )
    skip_unknown: bool = Field(
        _DEFAULT_OPTIONS.skip_unknown, description="Ignore ids that are not in the run."
    )

    def create_options(self) -> Options:
        """Lists become tuples, because options are batch keys."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in vars(self).items()
            if name in _OPTION_NAMES
        }
        return Options(**fields)


class SimilarRequest(_ItemsRequest):
    item: Id = Field(description="The item whose neighbors to return.")


class RecommendRequest(_ItemsRequest):
    history: list[Id] | None = _create_list_field(
        MAX_HISTORY_LENGTH,
        "Item ids; without `times`, oldest first. By default, the stored history of `user`.",
        default=None,
    )
    times: list[Time] | None = _create_list_field(
        MAX_HISTORY_LENGTH,
        "Each item's time: ISO 8601, in UTC by default, or an epoch number.",
        default=None,
    )
    time: Time | None = Field(
        None,
        description="The time of the request; by default, the latest of `times` or the end of "
        "the training data, whichever is later.",
    )
    event_types: list[Id | None] | None = _create_list_field(
        MAX_HISTORY_LENGTH, "Each item's event type, as in the log.", default=None
    )
    ratings: list[StrictFloat | None] | None = _create_list_field(
        MAX_HISTORY_LENGTH, "Each item's rating.", default=None
    )
    user: Id = Field(
        "", description="Selects the stored history, and the user token of a model that has one."
    )
    exclude_seen: bool | None = Field(
        _DEFAULT_OPTIONS.exclude_seen,
        description="Exclude the history's items; by default, as the server or the run specifies.",
    )
    temperature: float = Field(
        _DEFAULT_OPTIONS.temperature,
        ge=0,
        le=1e6,
        description="Above 0, sample items instead of ranking them.",
    )
    seed: int = Field(_DEFAULT_OPTIONS.seed, ge=0, lt=2**32)
    explain: bool = Field(_DEFAULT_OPTIONS.explain, description="Also return `explanations`.")

    @model_validator(mode="after")
    def _check_history_source(self) -> Self:
        columns = self.times, self.event_types, self.ratings
        if self.history is None and (self.user == "" or any(x is not None for x in columns)):
            raise PydanticCustomError(
                "missing_history",
                "Send `history`, or else `user` without `times`, `event_types` and `ratings`",
            )
        return self

    def create_history(self) -> History | list[Any] | None:
        """Return None for the stored history. The recommender converts integers to strings."""
        columns: Any = self.times, self.time, self.event_types, self.ratings
        item_ids: Any = self.history
        if item_ids is None or all(column is None for column in columns):
            return item_ids
        return History(item_ids, *columns)


class SimilarResponse(BaseModel):
    items: list[str]
    scores: list[float] = Field(description="Cosines.")
    titles: list[str]


class ItemExplanation(BaseModel):
    history: dict[str, float] = Field(
        description="By history item, how far the log-probability falls without that item."
    )
    scorers: dict[str, float] = Field(description="By scorer, its contribution to the score.")


class RecommendResponse(BaseModel):
    items: list[str]
    scores: list[float] = Field(description="Log-probabilities.")
    titles: list[str]
    popular: bool = Field(description="The history was empty, so items are ranked by frequency.")
    explanations: list[ItemExplanation] = Field([], description="One per item, with `explain`.")


class ErrorResponse(BaseModel):
    detail: str
