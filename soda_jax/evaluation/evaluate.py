"""Scores a finished run on held-out events."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from soda_jax.config.recipe import METRIC_CUTOFFS
from soda_jax.data.dataset import Dataset
from soda_jax.errors import require
from soda_jax.evaluation.baselines.tuning import rank_with_baselines
from soda_jax.evaluation.held_out import EXCLUSIONS, HeldOutSet
from soda_jax.evaluation.metrics import compute_category_entropy, compute_coverage
from soda_jax.evaluation.predictions import load_predictions
from soda_jax.evaluation.statistics import estimate_mean
from soda_jax.inference.options import Options
from soda_jax.inference.recommender import Recommender
from soda_jax.io.filesystem import PathLike
from soda_jax.kernels.gumbel import create_sampling
from soda_jax.retrieval.searcher import Searcher, compact_rankings
from soda_jax.runs.migrations import migrate_dataset
from soda_jax.runs.training_data import load_training_dataset

PAIRED_METRICS = "recall@10", "ndcg@10"

type RankingsByExclusion = Mapping[bool, Int[np.ndarray, "target rank"]]


def get_held_out_searcher(recommender: Recommender, dataset: Dataset, split: str) -> Searcher:
    """Return the searcher that scores `split`. Every table of held-out results must use it."""
    if split == "valid":
        return recommender.create_fold_searcher()
    if dataset.protocol == "time":
        return recommender.recount(dataset.get_known_events(split))
    return recommender.searcher


def evaluate(
    recommender: Recommender,
    split: str = "test",
    data: PathLike | None = None,
    beam: int | None = None,
    constrained: bool = True,
    temperature: float = Options.temperature,
    rescore: bool = True,
    *,
    baselines: bool = True,
    predictions: PathLike | None = None,
) -> dict[str, Any]:
    """Score a run's model and items of the training split, whatever was refitted or changed since.

    Args:
        recommender: The loaded run.
        split: "valid" or "test".
        data: The dataset's directory, if it has moved since training.
        beam: The beam width, if not the run's.
        constrained: If false, search covers all IDs, as TIGER's does, and nothing is rescored.
        temperature: Above 0, items are sampled.
        rescore: If false, the beam's ranking is scored, without the scorers.
        baselines: Whether to tune and score the baselines too.
        predictions: Another system's recommendations, to score on the same targets: JSON Lines of
            `user` and `items`, or a table of `user`, `item`, and `rank` or `score`. Either may
            have a `time`; see `write_histories`.

    Returns:
        `split`, `protocol`, the counts of `targets` and `users`, `beam` and
        `exclude_seen_by_default`. Then `recall@K`, `ndcg@K`, `precision@K`, `mrr@K` and
        `coverage@K` with seen items ranked, the same under `exclude_seen`, and both under the name
        of each baseline. By that name, `paired_tests` has the run's `difference` from it, with
        `margin` and `p`, and `baseline_settings` has the tuned values; both nest `exclude_seen`
        too. Unconstrained search adds `invalid@K`, and items with categories add `entropy@K`.
        `predictions` is reported like a baseline, with `prediction_counts` of what did not match.

    Raises:
        SodaError: If the dataset is missing or different, the split has too few targets, or an
            argument is invalid.
    """
    exclude_seen_by_default = recommender.directory.read_manifest().exclude_seen
    if not recommender.is_as_trained:
        recommender = Recommender.load_as_trained(recommender.run, recommender.mesh_axes)
    beam, k = recommender.beam if beam is None else beam, max(METRIC_CUTOFFS)
    require(beam >= k, f"`beam` is {beam}, below the largest metric cutoff; expected {k} or more.")
    require(
        constrained or not temperature,
        "Sampling follows only the IDs of items; remove `temperature` or `constrained=False`.",
    )
    options = Options(temperature=temperature)
    dataset = load_training_dataset(recommender.directory, data)
    held_out = HeldOutSet.from_dataset(dataset, split)
    held_out.check_size(split)
    results: dict[str, Any] = {"split": split, **held_out.describe_targets(), "beam": beam}
    results["exclude_seen_by_default"] = exclude_seen_by_default
    opponents: dict[str, RankingsByExclusion] = {}
    if predictions is not None:  # An invalid file must fail before any search.
        matched = load_predictions(predictions, dataset, held_out)
        opponents["predictions"], results["prediction_counts"] = matched

    searcher = get_held_out_searcher(recommender, dataset, split)
    if constrained:
        sampling = create_sampling(options.temperature, options.seed)
        rankings = held_out.rank_items_by_exclusion(
            searcher, beam, sampling=sampling, rescore=rescore
        )
    else:
        items = searcher.find_items(searcher.generate_ids(held_out.histories, beam))
        unseen_items = compact_rankings(items, ~held_out.histories.contains(items), beam)
        rankings = {False: items, True: unseen_items}
        for cutoff in METRIC_CUTOFFS:
            results[f"invalid@{cutoff}"] = float(np.mean(items[:, :cutoff] < 0))
    results |= compute_category_entropy(rankings[False], migrate_dataset(dataset).categories or ())

    if baselines:
        settings = results["baseline_settings"] = {}
        for name, tuned in rank_with_baselines(dataset, split, held_out.histories).items():
            opponents[name] = {key: result.rankings for key, result in tuned.items()}
            settings[name] = _nest_exclusions({key: tuned[key].settings for key in EXCLUSIONS})
    return results | _score_rankings(held_out, len(dataset.item_ids), rankings, opponents)


def _nest_exclusions(results: Mapping[bool, dict[str, Any]]) -> dict[str, Any]:
    return results[False] | {"exclude_seen": results[True]}


def _score_rankings(
    held_out: HeldOutSet,
    item_count: int,
    run: RankingsByExclusion,
    opponents: Mapping[str, RankingsByExclusion],
) -> dict[str, Any]:
    """Return the metrics of the run and of each opponent, and the paired tests between them."""

    def score_ranker(rankings: RankingsByExclusion) -> tuple[dict[str, Any], dict[bool, Any]]:
        by_user = {key: held_out.score_users(rankings[key]) for key in EXCLUSIONS}
        means = {
            key: {name: float(values.mean()) for name, values in by_user[key].items()}
            | compute_coverage(rankings[key], item_count)
            for key in EXCLUSIONS
        }
        return _nest_exclusions(means), by_user

    (results, run_metrics), paired_tests = score_ranker(run), {}
    for name, rankings in opponents.items():
        results[name], metrics = score_ranker(rankings)
        tests: dict[bool, dict[str, Any]] = {key: {} for key in EXCLUSIONS}
        for key in EXCLUSIONS:
            for metric in PAIRED_METRICS:
                mean, margin, p = estimate_mean(run_metrics[key][metric] - metrics[key][metric])
                tests[key][metric] = {"difference": mean, "margin": margin, "p": p}
        paired_tests[name] = _nest_exclusions(tests)
    return results | {"paired_tests": paired_tests}
