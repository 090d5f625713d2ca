"""Collects the contents of a report, by log. Only one run's model is in memory at a time."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from soda_jax.config.recipe import METRIC_CUTOFFS
from soda_jax.errors import SodaError
from soda_jax.evaluation.evaluate import get_held_out_searcher
from soda_jax.evaluation.held_out import EXCLUSIONS, HeldOutSet
from soda_jax.evaluation.tables import TableRow
from soda_jax.inference.recommender import Recommender
from soda_jax.report.metadata import RunMetadata, read_run_metadata, tabulate_settings
from soda_jax.report.samples import UserSample, create_random_histories, sample_users
from soda_jax.report.scores import (
    LogScores,
    RankerMetrics,
    sample_held_out_set,
    score_ranker,
    summarize_scores,
)
from soda_jax.report.tree import IdTree, build_id_tree
from soda_jax.runs.item_tables import load_items
from soda_jax.runs.located_runs import LocatedRun, group_by_log, shorten_paths

_logger = logging.getLogger(__name__)

_MAX_TREE_ITEMS = 20_000


class RunContents(NamedTuple):
    metadata: RunMetadata
    data_location: str
    data_fingerprint: str
    beam: int
    exclude_seen: bool
    """The run's default, which `samples` follow."""
    tree: IdTree | None
    samples: list[UserSample]


class LogContents(NamedTuple):
    """The part of a report on the runs of one log."""

    log_name: str
    names: list[str]
    """Of the runs, and then of the baselines."""
    runs: list[RunContents]
    settings: dict[str, list[str]]
    scores: LogScores | None
    has_data: bool
    error: str
    """Why `scores` is None."""


def collect_contents(runs: Sequence[LocatedRun], split: str) -> list[LogContents]:
    # Read first, so that a corrupt file fails before any scoring.
    metadata = [read_run_metadata(run.directory) for run in runs]
    max_tree_items, logs = max(_MAX_TREE_ITEMS // len(runs), 1), []
    for log_name, indices in group_by_log(runs).items():
        first_run, contents, metrics = runs[indices[0]], [], []
        error = _find_scoring_error(first_run, split)
        for index in indices:
            run_contents, run_metrics = _evaluate_run(
                runs[index], metadata[index], None if error else split, max_tree_items
            )
            contents.append(run_contents)
            metrics.append(run_metrics)
        scores = None if error else summarize_scores(first_run.get_dataset(), split, metrics)
        if error:
            _logger.warning("The report has no scores for %s. %s", log_name, error)
        baselines = scores.baselines if scores else []
        # Names are unique within a log, so that a/tiger and b/tiger share a row of a table.
        names = shorten_paths([run.metadata.path for run in contents], baselines) + baselines
        settings = tabulate_settings([run.metadata for run in contents])
        has_data = first_run.dataset is not None
        logs.append(LogContents(log_name, names, contents, settings, scores, has_data, error))
    return logs


def _find_scoring_error(run: LocatedRun, split: str) -> str:
    """Return why the run cannot be scored, or an empty string."""
    try:
        HeldOutSet.from_dataset(run.get_dataset(), split).check_size(split)
    except SodaError as error:
        return str(error)
    return ""


def _evaluate_run(
    run: LocatedRun, metadata: RunMetadata, split: str | None, max_tree_items: int
) -> tuple[RunContents, dict[bool, RankerMetrics]]:
    """Return the run's contents and, unless `split` is None, its metrics by `exclude_seen`."""
    recommender, items = Recommender.load_as_trained(run.location), load_items(run.directory)
    beam, item_count = max(recommender.beam, *METRIC_CUTOFFS), len(items.item_ids)
    exclude_seen = run.directory.read_manifest().exclude_seen
    metrics: dict[bool, RankerMetrics] = {}
    event_counts = run.dataset.training.count_items(item_count) if run.dataset else None
    if split and event_counts is not None:
        # The datasets of one log may differ in their item indices, so this is not shared.
        held_out = sample_held_out_set(run.get_dataset(), split)
        searcher = get_held_out_searcher(recommender, run.get_dataset(), split)
        rankings = held_out.rank_items_by_exclusion(searcher, beam)
        metrics = {key: score_ranker(held_out, rankings[key], event_counts) for key in EXCLUSIONS}
        samples = sample_users(items, held_out.histories, held_out.targets, rankings[exclude_seen])
    else:
        histories = create_random_histories(item_count)
        ranking = recommender.searcher.search(histories, beam, histories if exclude_seen else None)
        samples = sample_users(items, histories, None, ranking.items)
    tree = build_id_tree(items, event_counts, max_tree_items)
    data = run.data_location, run.data_fingerprint
    return RunContents(metadata, *data, beam, exclude_seen, tree, samples), metrics


def iterate_table_rows(log: LogContents) -> Iterator[TableRow]:
    """Yield the log's two accuracy tables. Differences are from the best baseline."""
    scores = log.scores
    assert scores
    for exclude_seen, table in ((False, scores.seen_ranked), (True, scores.seen_excluded)):
        for index, name in enumerate(log.names):
            run = log.runs[index] if index < len(log.runs) else None
            is_base = name == table.best_baseline
            for metric, estimate in table.metrics[index].items():
                difference = table.differences[index][metric]
                yield TableRow(
                    log=log.log_name,
                    method=name,
                    metric=metric,
                    mean=estimate.mean,
                    margin_over_users=estimate.margin,
                    margin_over_seeds=None,
                    base=None if is_base else table.best_baseline,
                    difference=None if is_base else difference.mean,
                    difference_margin_over_users=None if is_base else difference.margin,
                    difference_margin_over_seeds=None,
                    p_over_users=None if is_base else difference.p,
                    p_over_seeds=None,
                    split=scores.split,
                    exclude_seen=exclude_seen,
                    seeds=1 if run else None,
                    users=scores.user_count,
                    held_out_users=scores.held_out_user_count,
                    training_fraction=1.0 if run else scores.baseline_fraction,
                    data=(run or log.runs[0]).data_location,
                    runs=run.metadata.path if run else "",
                    protocol=scores.protocol,
                    targets=scores.target_count,
                    held_out_targets=scores.held_out_target_count,
                )
