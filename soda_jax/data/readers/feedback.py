"""Selection of the events that are negative feedback, and therefore not targets."""

import logging
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from soda_jax.data.columns import ReadingOptions
from soda_jax.data.events import IS_TARGET, RATING, TYPE, EventColumns
from soda_jax.data.readers.interactions import Interactions
from soda_jax.data.readers.log_schema import QUANTITY
from soda_jax.errors import require, suggest_name

logger = logging.getLogger(__name__)

_NEGATIVE_TYPE_PATTERN = re.compile(
    r"\b(return(?!ing| ?visit)|refund|cancel|chargeback|remov|delet|dislike|downvote|thumbs? ?down"
    r"|un(like|fav|follow|subscribe)|not ?interested|(hide|skip|skipped)\b)"
)
# The lowest rating of a target, by the top of the rating scale.
_MIN_RATING_BY_SCALE = {1: 0.5, 3: 2.0, 5: 3.0, 10: 5.0, 100: 50.0}
_MAX_LISTED_TYPE_COUNT = 10


def is_negative_type(name: str) -> bool:
    """Return whether an event type's name denotes negative feedback.

    >>> [is_negative_type(name) for name in ("orderCancelled", "cart_remove", "return_visit")]
    [True, True, False]
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower()
    return bool(_NEGATIVE_TYPE_PATTERN.search(words))


def _mark_negative_types(
    log: Interactions, requested_names: Sequence[str] | None
) -> tuple[Bool[np.ndarray, " event"], str]:
    names = list(filter(is_negative_type, log.event_types))
    if requested_names is not None:
        known_names = {name.casefold() for name in log.event_types}
        for name in requested_names:
            require(
                name.strip().casefold() in known_names,
                f"`negative_events` has {name!r}, which is not a value of "
                f"{log.column_names[TYPE]}. {suggest_name(name, log.event_types)}",
            )
        folded_names = {name.strip().casefold() for name in requested_names}
        names = [name for name in log.event_types if name.casefold() in folded_names]
    mask = np.isin(log.columns[TYPE], [log.event_types.index(name) for name in names])
    listed_names = ", ".join(names[:_MAX_LISTED_TYPE_COUNT])
    return mask, f"of type {listed_names}" if names else "of a negative type"


def _infer_min_rating(ratings: Float[np.ndarray, " event"]) -> float | None:
    """Return the middle of the scale of `ratings`, or None if they are not on a known scale."""
    lowest, highest = float(ratings.min()), float(ratings.max())
    if lowest < 0 < highest:
        return 0.0
    scale = next((top for top in _MIN_RATING_BY_SCALE if highest <= top), None)
    # Play counts and amounts, which exports also name "rating", are mostly far below their maximum.
    if scale is None or (scale == 100 and np.median(ratings) < _MIN_RATING_BY_SCALE[scale]):
        return None
    return min(_MIN_RATING_BY_SCALE[scale], highest)


def _mark_low_ratings(
    log: Interactions, min_rating: float | None, training_ratings: Float[np.ndarray, " known"]
) -> tuple[Bool[np.ndarray, " event"], str]:
    ratings = log.columns[RATING]
    if min_rating is not None:
        return ratings < np.float32(min_rating), f"rated below {min_rating:g}"
    # The scale comes from the training events, so that no held-out rating changes their labels.
    sample = training_ratings[~np.isnan(training_ratings)]
    sample = sample if len(sample) else ratings[~np.isnan(ratings)]
    min_rating = _infer_min_rating(sample) if len(sample) else None
    if min_rating is None:
        return np.zeros(len(ratings), bool), "rated low (the values are on no known rating scale)"
    if min_rating > 1 and (ratings == 0).any():
        return (ratings < min_rating) & (ratings != 0), f"rated below {min_rating:g} (0 is unrated)"
    return ratings < min_rating, f"rated below {min_rating:g}"


def build_event_columns(
    log: Interactions, options: ReadingOptions, training_ratings: Float[np.ndarray, " known"]
) -> EventColumns:
    """Return the log's stored columns, with `IS_TARGET` if any event is negative feedback."""
    columns, negative_events, min_rating = (
        options.columns,
        options.negative_events,
        options.min_rating,
    )
    rules = (
        (TYPE, "event", "negative_events", negative_events),
        (RATING, "rating", "min_rating", min_rating),
        (QUANTITY, "quantity", None, None),
    )
    negative_mask = np.zeros(len(log.items), bool)
    for name, role, parameter, value in rules:
        if name not in log.columns:
            require(
                value in (None, (), []),
                f"`{parameter}` requires the log's {role} column; name it with `columns.{role}`.",
            )
            continue
        column = log.column_names[name]
        if not options.uses_defaults and value is None and getattr(columns, role) is None:
            logger.info(
                f"{column} excludes no target, as in the papers' protocol; "
                f"set `{parameter or f'columns.{role}'}` to change that."
            )
            continue
        if name == TYPE:
            mask, criterion = _mark_negative_types(log, negative_events)
        elif name == RATING:
            mask, criterion = _mark_low_ratings(log, min_rating, training_ratings)
        else:
            mask, criterion = log.columns[QUANTITY] < 0, "with a negative quantity"
        negative_mask |= mask
        outcome = f"there are no events {criterion}, so it excludes no target"
        if mask.any():
            outcome = f"{mask.sum():,} event(s) {criterion} stay in histories but are not targets"
        remedy = f"`{parameter}`, or " if parameter else ""
        logger.info(f"{column}: {outcome}. To change that, set {remedy}`columns.{role}` to none.")
    stored_columns = {name: values for name, values in log.columns.items() if name != QUANTITY}
    return stored_columns | ({IS_TARGET: ~negative_mask} if negative_mask.any() else {})
