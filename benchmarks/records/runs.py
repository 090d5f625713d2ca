"""Trains every run of the plan, and evaluates it on the test split once."""

import functools
from pathlib import Path

import numpy as np
from harness.scoring import UserMetrics, score_baselines, score_ranker, score_rankings
from harness.tasks import create_recipes, load_or_compute, train_runs

from records.datasets import prepare_dataset
from records.plan import DISTILLED, RECIPES, SEEDS
from soda_jax import Recipe, Recommender
from soda_jax.data.dataset import Dataset
from soda_jax.evaluation.cross_fitting import cross_fit_mixers
from soda_jax.evaluation.evaluate import get_held_out_searcher
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.retrieval.mixer import Candidates, rank_candidates
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.model_files import load_rescorer
from soda_jax.workflows.run_store import RunStore


class Records:
    def __init__(self, source: Path, out: Path):
        self._get_store = functools.cache(
            lambda data: RunStore(out / data.lower(), prepare_dataset(data, source, out))
        )
        self.score_baselines = functools.cache(
            lambda data: score_baselines(self.load_dataset(data))
        )

    def load_dataset(self, data: str) -> Dataset:
        return Dataset.load(self._get_store(data).data)

    def _create_recipe(self, data: str, name: str, seed: int) -> Recipe:
        gin_files, settings = RECIPES[name]
        if name == DISTILLED:  # Instead of training the same teacher again.
            settings = {**settings, "TEACHER": repr(str(self.get_run_path(data, "Default", seed)))}
        return create_recipes(gin_files, {**settings, "SEED": str(seed)}, 1)[0]

    def get_run_path(self, data: str, name: str, seed: int) -> Path:
        return self._get_store(data).get_run_path(self._create_recipe(data, name, seed))

    def list_finished_seeds(self, data: str, name: str) -> list[int]:
        return [x for x in SEEDS if RunDirectory(self.get_run_path(data, name, x)).is_finished()]

    def train_run(self, data: str, name: str, seed: int) -> Path:
        if name == DISTILLED:
            self.train_run(data, "Default", seed)
        return train_runs(self._get_store(data), [self._create_recipe(data, name, seed)])[0]

    def score_run(self, data: str, recipe: str, seed: int) -> UserMetrics:
        """Metrics with `beam_` in front are those of the beam, without rescoring."""
        run = self.train_run(data, recipe, seed)

        def compute_metrics() -> UserMetrics:
            recommender, dataset = Recommender.load_as_trained(run), self.load_dataset(data)
            held_out = HeldOutSet.from_dataset(dataset, "test")
            searcher = get_held_out_searcher(recommender, dataset, "test")
            rank = functools.partial(held_out.rank_items_by_exclusion, searcher, recommender.beam)
            metrics = score_ranker(held_out, rank().__getitem__)
            if not recommender.directory.read_manifest().scorers:
                return metrics
            beam_metrics = score_ranker(held_out, rank(rescore=False).__getitem__)
            return metrics | {f"beam_{name}": values for name, values in beam_metrics.items()}

        path = self._get_store(data).directory / "scores" / f"{run.name}.json"
        return load_or_compute(path, compute_metrics)

    def ablate_scorers(self, data: str, seed: int) -> dict[str, UserMetrics]:
        """Score the default without one scorer at a time, refitting the weights on validation."""
        run = self.train_run(data, "Default", seed)
        path = self._get_store(data).directory / "scores" / f"{run.name}-scorers.json"
        return load_or_compute(path, lambda: _score_without_scorers(run, self.load_dataset(data)))


def _score_without_scorers(run: Path, dataset: Dataset) -> dict[str, UserMetrics]:
    recommender = Recommender.load_as_trained(run)
    rescorer = load_rescorer(recommender.directory)
    assert rescorer is not None
    scorer_names = [type(scorer).__name__ for scorer in rescorer.scorers for _ in scorer.priors]
    priors = np.array(
        [prior for scorer in rescorer.scorers for prior in scorer.priors.values()], np.float32
    )
    valid, test = (HeldOutSet.from_dataset(dataset, split) for split in ("valid", "test"))
    candidates = [
        get_held_out_searcher(recommender, dataset, split).gather_candidates(
            held_out.histories, recommender.beam
        )
        for split, held_out in (("valid", valid), ("test", test))
    ]
    results = {}
    for name in dict.fromkeys(scorer_names):
        feature_mask = np.array(scorer_names) != name
        valid_candidates, test_candidates = (
            Candidates(items, features[:, feature_mask]) for items, features in candidates
        )
        rows, width = np.arange(valid.target_count), len(rescorer.mixers[0].bias)
        mixers, _ = cross_fit_mixers(valid, valid_candidates, rows, priors[feature_mask], width)
        results[name] = score_rankings(test, rank_candidates(test_candidates, *mixers))
    return results
