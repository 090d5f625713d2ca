"""Column name overrides and other options of the readers."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

NO_COLUMN = "none"
"""The name that turns the detection of an optional column off."""
ATTRIBUTE_COLUMN_NAMES = {
    "price": ("price",),
    "brand": ("brand", "store"),
    "categories": ("categories", "category", "genres", "genre", "tags", "class"),
}
"""The default attributes, and the catalogue columns that each is read from."""


@dataclasses.dataclass(frozen=True)
class Columns:
    """Names of the input columns that are not detected automatically; None means detect.

    Args:
        user: User id column of the interaction log.
        item: Item id column of the log, and of the catalogue if it has a column of that name.
        time: Timestamp column of the log, or a date and a time-of-day column as `"day,clock"`.
            `"none"` uses the row order instead.
        time_format: `strptime` format of the timestamps, such as `"%d/%m/%Y"`.
        text: Columns that form the item text, in order: the catalogue's, or without a catalogue
            the log's. The default is the catalogue's title, price, brand, categories and
            description.
        event: Event type column of the log, or `"none"`.
        rating: Rating column of the log, or `"none"`.
        quantity: Quantity column of the log, or `"none"`.
        title: Title column of the catalogue, or without a catalogue of the log; or `"none"`.
        item_key: Catalogue column that holds the log's item ids.
        attributes: Columns to store with each item, or `("none",)`. The default is the
            catalogue's brand, categories and price.
    """

    user: str | None = None
    item: str | None = None
    time: str | None = None
    time_format: str | None = None
    text: tuple[str, ...] | None = None
    event: str | None = None
    rating: str | None = None
    quantity: str | None = None
    title: str | None = None
    item_key: str | None = None
    attributes: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True)
class ReadingOptions:
    """How a dataset's files were read, so that an update reads later ones alike."""

    columns: Columns = Columns()
    where: str | None = None
    negative_events: Sequence[str] | None = None
    min_rating: float | None = None
    uses_defaults: bool = True
    """Whether a column for which no option is given can mark negative feedback too."""
    has_catalogue: bool = False
    date_format: str | None = None
    """The inferred order of day, month and year, which one day's events cannot show."""

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self), default=list))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> ReadingOptions:
        return cls(**{**fields, "columns": Columns(**fields["columns"])})
