"""Evaluates every selected run on the test split once, and stores the results."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.scoring import SeedMetrics, UserMetrics, score_ranker, stack_seeds
from harness.tasks import load_or_compute

import soda_jax
from soda_jax.config.digest import compute_digest
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.evaluate import get_held_out_searcher
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.workflows.cold_start import run_cold_start
from soda_jax.workflows.run_store import RunStore
from study.plan import TEMPERATURES
from study.runs import Study

_DECODING_BEAM = 50


def score_runs(store: RunStore, runs: Sequence[Path]) -> SeedMetrics:
    def score_run(run: Path) -> UserMetrics:
        recommender, dataset = soda_jax.Recommender.load_as_trained(run), Dataset.load(store.data)
        held_out = HeldOutSet.from_dataset(dataset, "test")
        searcher = get_held_out_searcher(recommender, dataset, "test")
        rank_items = partial(held_out.rank_items, searcher, recommender.beam)
        return score_ranker(held_out, rank_items)

    directory = store.directory / "test"
    return stack_seeds(
        [load_or_compute(directory / f"{run.name}.json", partial(score_run, run)) for run in runs]
    )


def score_on_beauty(study: Study, name: str) -> SeedMetrics:
    return score_runs(study.beauty, study.train_on_beauty(name))


def score_on_pet(study: Study, method: str) -> SeedMetrics:
    return score_runs(study.pet, study.train_on_pet(method))


def evaluate_decodings(study: Study, method: str) -> dict[str, Any]:
    """Evaluate seed 0 with a beam of 50: constrained, unconstrained and sampled."""
    run, data = study.train_on_beauty(method)[0], study.beauty.data
    decodings: dict[str, dict[str, Any]] = {
        "Beam search": {},
        "Unconstrained": {"constrained": False},
        **{f"Sampled, T = {value:g}": {"temperature": value} for value in TEMPERATURES},
    }
    return load_or_compute(
        study.beauty.directory / "test" / f"{run.name}-decodings.json",
        lambda: {
            name: soda_jax.evaluate(
                soda_jax.Recommender(run), "test", data, _DECODING_BEAM, baselines=False, **options
            )
            for name, options in decodings.items()
        },
    )


def evaluate_cold_start(study: Study, method: str) -> dict[str, Any]:
    store, recipe = study.beauty, study.create_tuned_recipe(method)
    name = f"cold-start-{compute_digest(store.fingerprint, recipe)}"
    return load_or_compute(
        store.directory / "test" / f"{name}.json",
        lambda: run_cold_start(store.data, store.directory / name, recipe),
    )
