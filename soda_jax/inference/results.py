"""What a request returns."""

from typing import NamedTuple, Self


class Explanation(NamedTuple):
    """Why an item was recommended. Both mappings are in descending order of their values.

    Attributes:
        history: For each of the latest 8 distinct history items, by id, how far the recommended
            item's log-probability falls if that item's events are removed from the history.
        scorers: For each scorer, by name, its share of the difference between the item's score
            and that of a candidate with the mean features. It is empty for an added item, and in
            a run without scorers.
    """

    history: dict[str, float]
    scorers: dict[str, float]


class _RecommendationFields(NamedTuple):
    items: list[str]
    scores: list[float]
    popular: bool


class Recommendations(_RecommendationFields):
    """The result for one history. It unpacks as `(items, scores, popular)`.

    Attributes:
        items: Item ids, best first, or in the order drawn.
        scores: Log-probabilities; from `similar`, cosines.
        popular: Whether the history was empty, so that these are the most frequent items, lately
            if known.
        explanations: One for each item if `explain` was set, and otherwise None.
    """

    explanations: list[Explanation] | None = None

    def __new__(
        cls,
        items: list[str],
        scores: list[float],
        popular: bool = False,
        explanations: list[Explanation] | None = None,
    ) -> Self:
        recommendations = super().__new__(cls, items, scores, popular)
        if explanations is not None:
            recommendations.explanations = explanations
        return recommendations
