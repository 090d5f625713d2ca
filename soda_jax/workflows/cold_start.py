"""TIGER's cold-start experiment: train without some items, then try to recommend them."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from soda_jax.config.recipe import Recipe
from soda_jax.data.dataset import Dataset
from soda_jax.data.sequences import Sequences, enumerate_groups
from soda_jax.data.splits import split_by_last_item
from soda_jax.data.strings import Strings
from soda_jax.embeddings.content import load_content_vectors
from soda_jax.embeddings.neighbors import Neighbors, find_nearest_neighbors
from soda_jax.errors import require
from soda_jax.evaluation.evaluate import get_held_out_searcher
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.inference.recommender import Recommender
from soda_jax.io.filesystem import PathLike, is_empty_or_missing
from soda_jax.retrieval.prefix_matching import insert_prefix_matches
from soda_jax.retrieval.searcher import Searcher, compact_rankings
from soda_jax.runs.item_tables import load_item_tables, load_items
from soda_jax.runs.model_files import load_tokenizer
from soda_jax.runtime.mesh import Mesh
from soda_jax.workflows.train import train

WITHHELD_FRACTION = 0.05
_K = 10

type _RankItems = Callable[[int], Int[np.ndarray, "user rank"]]
"""Maps the maximum number of new items in a ranking to the rankings."""


def run_cold_start(
    data: PathLike, out: PathLike, recipe: Recipe, epsilons: Sequence[float] = (0.0, 0.1, 0.2, 0.5)
) -> dict[str, Any]:
    """Return test Recall@10 and NDCG@10, for all users and for those whose target was withheld.

    New items fill at most a fraction epsilon of the top 10. `out` gets the reduced data and a run.
    """
    dataset, out, mesh = Dataset.load(data), Path(out), Mesh.create(recipe.mesh)
    _check_experiment(dataset, out, recipe, epsilons)
    raw_vectors = np.asarray(load_content_vectors(dataset, recipe.vectors, mesh), np.float32)
    new_mask = select_withheld_items(dataset, recipe.seed)
    known_items, new_items = np.flatnonzero(~new_mask), np.flatnonzero(new_mask)
    held_out = _remove_from_histories(HeldOutSet.from_dataset(dataset, "test"), new_mask)
    held_out.check_size("test")
    known_dataset = remove_items(dataclasses.replace(dataset, vectors=raw_vectors), new_mask)
    known_dataset.save(out / "known-data")
    vector_config = dataclasses.replace(recipe.vectors, text_encoder=None, text_precision="auto")
    recipe = dataclasses.replace(recipe, vectors=vector_config)
    train(out / "known-data", out / "run", recipe, refit=False)

    recommender = Recommender.load_as_trained(out / "run")
    item_vectors = load_item_tables(recommender.directory).vectors
    assert item_vectors is not None
    vectors = item_vectors.project_new_items(item_vectors.whiten_new_items(raw_vectors[new_items]))
    tokenizer = load_tokenizer(recommender.directory).to_module()
    codes = tokenizer.encode_in_chunks(vectors, mesh)

    searcher = get_held_out_searcher(recommender, known_dataset, "test")
    arguments = held_out.histories, recipe.beam, known_items, new_items
    if searcher.group_count == 1:
        rank_items = _match_prefixes(searcher, codes, *arguments)
    else:
        # No ID counts as used, since the model never predicts an unused collision token.
        no_ids = load_items(recommender.directory).semantic_ids[:0]
        new_ids = tokenizer.assign_new_ids(no_ids, codes)
        rank_items = _search_with_new_ids(searcher, new_ids, *arguments)
    # This protocol gives a user one target, of one item.
    new_target_mask = new_mask[held_out.targets.items()]

    def score_groups(rankings: Int[np.ndarray, "user rank"]) -> dict[str, Any]:
        metrics = held_out.score_users(rankings)
        return {
            group: {name: float(metrics[name][users].mean()) for name in ("recall@10", "ndcg@10")}
            for group, users in (("all", slice(None)), ("new", new_target_mask))
        }

    latest_items = known_items[held_out.histories.take_latest(1).flatten_events()[1]]
    return {
        "split": "test",
        **held_out.describe_targets(),
        "new_items": len(new_items),
        "users_with_new_target": int(new_target_mask.sum()),
        "epsilon": {
            str(epsilon): score_groups(rank_items(int(epsilon * _K))) for epsilon in epsilons
        },
        "nearest_neighbours": score_groups(_rank_neighbors(raw_vectors, latest_items)),
    }


def _match_prefixes(
    searcher: Searcher,
    new_codes: Int[np.ndarray, "new level"],
    histories: Sequences,
    beam: int,
    known_items: Int[np.ndarray, " known"],
    new_items: Int[np.ndarray, " new"],
) -> _RankItems:
    ids = searcher.generate_ids(histories, beam)
    items = np.append(known_items, -1)[searcher.find_items(ids)]
    prefixes = new_codes[:, : ids.shape[-1] - 1]
    return lambda max_count: insert_prefix_matches(ids, items, prefixes, new_items, max_count, _K)


def _search_with_new_ids(
    searcher: Searcher,
    new_ids: Int[np.ndarray, "new level"],
    histories: Sequences,
    beam: int,
    known_items: Int[np.ndarray, " known"],
    new_items: Int[np.ndarray, " new"],
) -> _RankItems:
    """Score new items as known ones, since independent groups of codes have no single prefix."""
    known = searcher.search(histories, beam, rescore=False)
    new = searcher.create_new_item_searcher(new_ids).search(histories, beam)
    order = np.argsort(-np.hstack([known.scores, new.scores]), axis=1, kind="stable")
    indices = np.take_along_axis(np.hstack([known.items, new.items]), order, axis=1)
    items = np.concatenate([known_items, new_items, [-1]])[indices]
    new_mask = indices >= len(known_items)
    new_counts = new_mask * np.cumsum(new_mask, axis=1)
    return lambda max_count: compact_rankings(items, new_counts <= max_count, _K)


def _check_experiment(
    dataset: Dataset, out: Path, recipe: Recipe, epsilons: Sequence[float]
) -> None:
    imports_ids = recipe.ids == "auto" and dataset.codes is not None
    require(
        recipe.generator.uses_semantic_ids
        and recipe.ids in ("auto", "learned")
        and not imports_ids
        and recipe.vectors.allows_content,
        "New items need a tokenizer learned on content vectors; use tiger.gin or letter.gin, on "
        "data without `ids`.",
    )
    require(
        dataset.protocol == "last_item",
        f"This experiment needs the papers' protocol, but the data is split by {dataset.protocol}; "
        "prepare it with `split` last_item.",
    )
    require(
        all(0 <= epsilon <= 1 for epsilon in epsilons),
        f"epsilons is {epsilons}; expected fractions from 0 to 1.",
    )
    require(
        is_empty_or_missing(out) or (out / "known-data").is_dir(),
        f"{out} holds something that is not a cold-start experiment; choose another `out`.",
    )


def select_withheld_items(dataset: Dataset, seed: int) -> Bool[np.ndarray, " item"]:
    """Select a random 5% of the items that are some user's test target."""
    targets = np.unique(dataset.get_holdout("test").targets.items())
    count = max(round(WITHHELD_FRACTION * len(targets)), 1)
    withheld = np.random.default_rng(seed).permutation(targets)[:count]
    return np.isin(np.arange(len(dataset.item_ids)), withheld)


def remove_items(dataset: Dataset, removed_mask: Bool[np.ndarray, " item"]) -> Dataset:
    """Remove items from a leave-one-out dataset, without moving any target into training."""
    assert dataset.split_offsets is None
    event_users, positions = enumerate_groups(dataset.lengths)
    event_mask = ~removed_mask[dataset.events]
    training_lengths = split_by_last_item(dataset.log.select_events(event_mask))[:, 0]
    remaining_lengths = np.bincount(event_users, event_mask, len(training_lengths))
    # A user who no longer has two targets would train on the former ones.
    short_mask = (training_lengths == remaining_lengths)[event_users]
    event_mask &= ~(short_mask & (positions >= dataset.resolved_offsets[event_users, 0]))
    users, event_counts = np.unique(event_users[event_mask], return_counts=True)
    items = np.flatnonzero(~removed_mask)
    return Dataset(
        item_ids=Strings(dataset.item_ids)[items],
        titles=Strings(dataset.titles)[items],
        texts=Strings(dataset.texts)[items],
        user_ids=Strings(dataset.user_ids)[users],
        lengths=event_counts,
        events=np.searchsorted(items, dataset.events[event_mask]).astype(np.int32),
        vectors=None if dataset.vectors is None else dataset.vectors[items],
        categories=None if dataset.categories is None else Strings(dataset.categories)[items],
        event_columns={name: column[event_mask] for name, column in dataset.log.columns.items()},
    )


def _remove_from_histories(
    held_out: HeldOutSet, removed_mask: Bool[np.ndarray, " item"]
) -> HeldOutSet:
    """Reindex the histories for the reduced catalogue. Targets keep the full one's indices."""
    histories = held_out.histories.select_events(~removed_mask[held_out.histories.items()])
    events = (np.cumsum(~removed_mask, dtype=np.int32) - 1)[histories.events]
    histories = dataclasses.replace(histories, events=events)
    return held_out._replace(histories=histories).select_targets(np.flatnonzero(histories.lengths))


def _rank_neighbors(
    vectors: Float[np.ndarray, "item dim"], latest_items: Int[np.ndarray, " user"]
) -> Int[np.ndarray, "user rank"]:
    """Rank the other items by their cosine to each user's latest."""
    queries, query_indices = np.unique(latest_items, return_inverse=True)
    no_neighbors = Neighbors.create_empty(len(queries), _K)
    neighbors = find_nearest_neighbors(vectors[queries], vectors, no_neighbors, 0, queries)
    return np.where(neighbors.cosines > -np.inf, neighbors.items, -1)[query_indices]
