"""The methods, trials and ablations of the study, and the papers' results.

Every tuned value is explicit, so that the runs do not change when selected values become defaults.
"""

from collections.abc import Mapping
from typing import NamedTuple

SEED_COUNT = 3
type Settings = Mapping[str, object]


class Method(NamedTuple):
    gin_file: str
    parent: str | None
    """The method whose selected settings this one starts from."""
    base_settings: Settings
    changes: tuple[Settings, ...]
    """Overrides of `base_settings`, one per additional trial."""


def _vary_individually(values: Mapping[str, tuple[object, ...]]) -> tuple[Settings, ...]:
    return tuple({name: value} for name, options in values.items() for value in options)


_SODA = {
    "SODA_WEIGHT": 0.01,
    "SODA_TAU": 0.1,
    "SODA_BETA": 10.0,
    "alternate/AdamW.learning_rate": 1e-5,
}
_STRONG_ALIGNMENT = {"SIA_WEIGHT": 0.01, "PSA_WEIGHT": 0.03}

# A SODA method has as many trials as its backbone, and varies only the settings that it adds.
METHODS = {
    "TIGER": Method(
        "tiger.gin",
        None,
        {
            "main/AdamW.learning_rate": 1e-2,
            "main/AdamW.weight_decay": 0.1,
            "main/AdamW.warmup": 0.1,
            "Recipe.dropout": 0.05,
            "VectorConfig.dim": 128,
        },
        _vary_individually(
            {
                "main/AdamW.learning_rate": (7e-3, 1.4e-2),
                "main/AdamW.weight_decay": (0.2,),
                "main/AdamW.warmup": (0.3,),
                "Recipe.dropout": (0.02, 0.1),
                "VectorConfig.dim": (64,),
            }
        ),
    ),
    "SODA-T": Method(
        "soda_tiger.gin",
        "TIGER",
        _SODA,
        _vary_individually(
            {
                "SODA_WEIGHT": (0.001, 0.1),
                "SODA_TAU": (0.01, 1.0),
                "SODA_BETA": (1.0, 100.0),
                "alternate/AdamW.learning_rate": (1e-4,),
            }
        ),
    ),
    "LETTER": Method(
        "letter.gin",
        "TIGER",
        {"COLLABORATIVE_WEIGHT": 0.02, "RANKING_TEMPERATURE": 1.0},
        _vary_individually({"COLLABORATIVE_WEIGHT": (0.2, 2.0), "RANKING_TEMPERATURE": (0.7,)}),
    ),
    "SODA-L": Method(
        "soda_letter.gin",
        "LETTER",
        _SODA,
        ({"SODA_WEIGHT": 0.001}, {"SODA_TAU": 1.0}, {"SODA_BETA": 100.0}),
    ),
    "ETEGRec": Method(
        "etegrec.gin",
        "TIGER",
        {"VectorConfig.source": "collaborative", "SIA_WEIGHT": 1e-4, "PSA_WEIGHT": 3e-4},
        (_STRONG_ALIGNMENT, {"VectorConfig.source": "auto", **_STRONG_ALIGNMENT}),
    ),
    "SODA-E": Method(
        "soda_etegrec.gin", "ETEGRec", _SODA, ({"SODA_WEIGHT": 0.001}, {"SODA_TAU": 1.0})
    ),
    "SASRec": Method(
        "sasrec.gin",
        None,
        {"Recipe.dropout": 0.3, "main/AdamW.learning_rate": 1e-2},
        ({"Recipe.dropout": 0.5}, {"main/AdamW.learning_rate": 3e-3}),
    ),
}
PAIRS = (("TIGER", "SODA-T"), ("LETTER", "SODA-L"), ("ETEGRec", "SODA-E"))

# Add-ons for SODA-T. With neither alternation nor the loss, it is TIGER.
ABLATIONS = {
    "Loss, no alternation": "ablations/no_alternation.gin",
    "Alternation, no loss": "ablations/no_loss.gin",
    "No negative": "ablations/no_negative.gin",
}
# Other interpretations of the paper, as add-ons and settings for SODA-T. They are only validated.
INTERPRETATIONS: dict[str, tuple[tuple[str, ...], Settings]] = {
    "The loss trains the tokenizer too, at a weight of 0.1": (
        ("ablations/tokenizer_loss.gin",),
        {"alternate/Soda.weight": 0.1},
    ),
    "The projection has a hidden layer of 256": ((), {"GeneratorConfig.projection_layers": (256,)}),
}
# These run with one seed.
ID_TYPES = {"RQ-VAE": None, "Random": "ablations/random_ids.gin", "LSH": "ablations/lsh_ids.gin"}
TEMPERATURES = (1.0, 1.5, 2.0)

# Test Recall@10 and NDCG@10 on Beauty, with seen items ranked.
SODA_PAPER = {
    "TIGER": (0.0594, 0.0320),
    "SODA-T": (0.0698, 0.0385),
    "LETTER": (0.0670, 0.0359),
    "SODA-L": (0.0741, 0.0414),
    "ETEGRec": (0.0775, 0.0426),
    "SODA-E": (0.0809, 0.0440),
    "Alternation, no loss": (0.0653, 0.0367),
    "No negative": (0.0639, 0.0366),
}
ORIGINAL_PAPERS = {
    "TIGER": (0.0648, 0.0384),
    "LETTER": (0.0672, 0.0364),
    "RQ-VAE": (0.0648, 0.0384),
    "Random": (0.0434, 0.0250),
    "LSH": (0.0533, 0.0309),
}
BEST_PUBLISHED_RECALLS = {
    name: max(SODA_PAPER[name][0], ORIGINAL_PAPERS.get(name, (0, 0))[0])
    for pair in PAIRS
    for name in pair
}
