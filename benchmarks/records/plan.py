"""The datasets, recipes and seeds of the runs."""

SEEDS = range(3)
ABLATION_SEEDS = range(1)

type GinConfig = tuple[list[str], dict[str, str]]
"""Gin files, and overrides in gin's syntax."""

ABLATIONS: dict[str, GinConfig] = {
    "With SODA's loss, at 0.01": (["default.gin"], {"SODA_WEIGHT": "0.01"}),
    "Without smoothing": (["default.gin"], {"VectorConfig.smoothing": "0"}),
    "On a one-pass T5": (["rescored_t5.gin"], {}),
}
DISTILLED, LARGER_BUDGET = "Distilled generator", "Default, with a budget of 60 minutes"
RECIPES: dict[str, GinConfig] = {
    "Default": (["default.gin"], {}),
    DISTILLED: (["generator.gin"], {}),
    LARGER_BUDGET: (["default.gin"], {"BUDGET_MINUTES": "60"}),
    "RPG": (["rpg.gin"], {}),
    "Two ID sets": (["id_sets.gin"], {}),
    "SASRec": (["sasrec.gin"], {}),
    "GRU4Rec": (["gru4rec.gin"], {}),
    "BERT4Rec": (["bert4rec.gin"], {}),
    "TIGER": (["tiger.gin", "one_pass.gin", "small_catalogue.gin"], {}),
    **ABLATIONS,
}
# By dataset, the recipes that the default is compared with.
COMPARISONS = {
    "Beauty": (DISTILLED, "RPG", "Two ID sets", "SASRec", "GRU4Rec", "BERT4Rec"),
    "MovieLens-1M": (LARGER_BUDGET,),
    "Pet": (),
    "Office": ("SASRec",),
    "MovieLens": ("SASRec",),
}
TIE_RECIPES = "Default", "SASRec", "TIGER"


def get_tie_datasets(seed: int) -> tuple[str, str]:
    """Return the names of Musical Instruments as published, and with shuffled ties."""
    return "Instruments", f"Instruments-shuffled-{seed}"


def list_runs() -> list[tuple[str, str, int]]:
    """Return the dataset, recipe and seed of every run, in training order."""
    return [
        *(
            (data, recipe, seed)
            for data, other_recipes in COMPARISONS.items()
            for recipe in ("Default", *other_recipes)
            for seed in (ABLATION_SEEDS if recipe == LARGER_BUDGET else SEEDS)
        ),
        *(
            (data, recipe, seed)
            for recipe in TIE_RECIPES
            for seed in SEEDS
            for data in get_tie_datasets(seed)
        ),
        *(("Beauty", recipe, seed) for seed in ABLATION_SEEDS for recipe in ABLATIONS),
    ]
