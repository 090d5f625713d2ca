"""Trains the default recipe without a random 5% of the items, adds them, and scores both groups.

python benchmarks/new_items.py DATA OUT [valid|test] [SEED]
"""

import argparse
import dataclasses
import shutil
from pathlib import Path

from harness.process import configure_process
lazy import numpy as np
lazy import pyarrow as pa
lazy from harness.data import list_item_ids, require_leave_one_out
lazy from harness.markdown import format_mean, format_table

import soda_jax
lazy from soda_jax.data.dataset import Dataset
lazy from soda_jax.data.sequences import Sequences
lazy from soda_jax.data.strings import Strings
lazy from soda_jax.embeddings.content import load_content_vectors
lazy from soda_jax.embeddings.neighbors import Neighbors, find_nearest_neighbors
lazy from soda_jax.evaluation.held_out import HeldOutSet
lazy from soda_jax.evaluation.statistics import estimate_mean
lazy from soda_jax.retrieval.searcher import compact_rankings
lazy from soda_jax.runs.directory import RunDirectory
lazy from soda_jax.runs.item_tables import load_item_tables
lazy from soda_jax.runtime.mesh import Mesh
lazy from soda_jax.workflows.cold_start import WITHHELD_FRACTION, remove_items

NEIGHBOR_COUNT, CUTOFF = 100, 10


def rank_recommendations(
    recommender: soda_jax.Recommender, dataset: Dataset, histories: Sequences
) -> np.ndarray:
    """Return indices into `dataset`, whose catalogue is not in the run's order."""
    indices = {item_id: index for index, item_id in enumerate(dataset.item_ids)}
    results = recommender.recommend(
        list_item_ids(dataset, histories), CUTOFF, exclude_seen=True, skip_unknown=True
    )
    return np.array([[indices[item_id] for item_id in result.items] for result in results])


def load_without_scorers(run: Path, changes: bool) -> soda_jax.Recommender:
    """Load a copy of `run` that recommends by its generator alone."""
    copy = shutil.copytree(run, run.with_name(f"{run.name}-generator"), dirs_exist_ok=True)
    RunDirectory(copy).update_manifest(scorers={}, mixers=[])
    return soda_jax.Recommender(copy, changes=changes)


def rank_neighbors(vectors: np.ndarray, histories: Sequences) -> np.ndarray:
    """Rank the unseen items by their cosine to the latest item of a history."""
    queries, query_indices = np.unique(histories.take_latest(1).items(), return_inverse=True)
    no_neighbors = Neighbors.create_empty(len(queries), NEIGHBOR_COUNT)
    items = find_nearest_neighbors(vectors[queries], vectors, no_neighbors).items[query_indices]
    return compact_rankings(items, ~histories.contains(items), CUTOFF)


def print_recalls(
    rankings: dict[str, np.ndarray], held_out: HeldOutSet, new_mask: np.ndarray
) -> None:
    new_target_mask = new_mask[held_out.targets.items()]
    user_masks = new_target_mask, ~new_target_mask, np.ones_like(new_target_mask)
    rows = []
    for name, items in rankings.items():
        hits = held_out.score_users(items)["recall@10"]
        cells = [format_mean(*estimate_mean(hits[mask])[:2]) for mask in user_masks]
        rows.append([name, *cells, f"{new_mask[items].mean():.1%}"])
    print(f"{new_mask.sum()} new items; users: {[int(mask.sum()) for mask in user_masks]}")
    headings = "Recall@10", "New target", "Other target", "All", "New items in the top 10"
    print(format_table(headings, rows))


def run_benchmark(data: str, out: Path, split: str, seed: int) -> None:
    dataset, recipe, run = Dataset.load(data), soda_jax.load_recipe(SEED=seed), out / f"run-{seed}"
    require_leave_one_out(dataset)
    held_out = HeldOutSet.from_dataset(dataset, split)
    vectors = np.asarray(load_content_vectors(dataset, recipe.vectors, Mesh.create()), np.float32)
    item_count = len(vectors)
    new_mask = np.random.default_rng(seed).permutation(item_count) < WITHHELD_FRACTION * item_count

    remove_items(dataclasses.replace(dataset, vectors=vectors), new_mask).save(f"{run}-data")
    soda_jax.train(f"{run}-data", run, recipe, refit=False)
    new_ids = Strings(dataset.item_ids)[np.flatnonzero(new_mask)]
    soda_jax.add_items(run, pa.table({"id": new_ids.arrow}), vectors[new_mask])

    before, after = soda_jax.Recommender.load_as_trained(run), soda_jax.Recommender(run)
    item_vectors, histories = load_item_tables(after.directory).vectors, held_out.histories
    assert item_vectors is not None
    rankings = {
        "Before adding": rank_recommendations(before, dataset, histories),
        "After `add-items`": rank_recommendations(after, dataset, histories),
        "The generator alone, before": rank_recommendations(
            load_without_scorers(run, changes=False), dataset, histories
        ),
        "The generator alone, after": rank_recommendations(
            load_without_scorers(run, changes=True), dataset, histories
        ),
        "Nearest neighbours of the latest item": rank_neighbors(vectors, histories),
        "The same, on whitened vectors": rank_neighbors(item_vectors.whitening(vectors), histories),
    }
    print_recalls(rankings, held_out, new_mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("split", nargs="?", choices=("valid", "test"), default="test")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    with configure_process():
        run_benchmark(arguments.data, arguments.out, arguments.split, arguments.seed)


if __name__ == "__main__":
    main()
