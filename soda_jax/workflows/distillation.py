"""Generates histories that a teacher has never seen, and labels them with its distributions.

On its own training histories a teacher repeats the target that it memorized. A generated history
has no such target.
"""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from soda_jax.config.gin_loader import load_recipe
from soda_jax.config.recipe import Recipe
from soda_jax.config.schedule import Distillation
from soda_jax.data.dataset import Dataset
from soda_jax.data.events import TIME
from soda_jax.data.sequences import Sequences
from soda_jax.data.soft_targets import SoftTargets, draw_columns
from soda_jax.data.training_batches import Examples, find_examples, get_prefixes
from soda_jax.errors import require
from soda_jax.io.arrays import load_arrays, save_arrays
from soda_jax.retrieval.buckets import SMALL_LIST_SIZE
from soda_jax.retrieval.searcher import Searcher
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import create_run_catalogue, load_item_tables, load_items
from soda_jax.runs.model_files import load_model, load_rescorer
from soda_jax.runtime.cluster import run_on_leader
from soda_jax.runtime.mesh import Mesh

logger = logging.getLogger(__name__)

type Labels = tuple[Int[np.ndarray, "example candidate"], Float[np.ndarray, "example candidate"]]
type Labeler = Callable[[Sequences], Labels]


def resolve_teacher(config: Distillation, dataset: Dataset, seed: int) -> Recipe | RunDirectory:
    """Return the teacher's recipe, or its finished run.

    Raises:
        SodaError: If the teacher does not exist, has seen other events, or needs a teacher itself.
    """
    if config.teacher.endswith(".gin"):
        recipe = dataclasses.replace(load_recipe(config.teacher), seed=seed)
        require(
            not any(stage.distillation for stage in recipe.stages),
            f"Distillation.teacher is {config.teacher}, which has a teacher too; train it first, "
            "and give its run directory.",
        )
        return recipe
    run = RunDirectory.from_location(config.teacher)
    manifest = run.read_finished_manifest()
    require(
        manifest.data_fingerprint == dataset.fingerprint and manifest.holds_out,
        f"Distillation.teacher is {run}, which is a refit or was trained on other data; give a "
        "run of this data, or a gin file.",
    )
    return run


def create_labeler(teacher: RunDirectory, candidate_count: int, mesh: Mesh) -> Labeler:
    catalogue = create_run_catalogue(teacher, load_items(teacher), load_item_tables(teacher))
    searcher = Searcher(load_model(teacher), catalogue, mesh, load_rescorer(teacher))
    exclude_seen = teacher.read_manifest().exclude_seen

    def label_histories(histories: Sequences) -> Labels:
        # Longer lists are padded 16-fold, and a student reads fewer events.
        histories = histories.take_latest(max(SMALL_LIST_SIZE, searcher.bucket_policy.max_history))
        items, log_p = searcher.search(
            histories, candidate_count, histories if exclude_seen else None
        )
        return items.clip(0), np.exp(log_p - np.nan_to_num(log_p[:, :1], neginf=0))

    return label_histories


def _sample_users(log: Sequences, max_event_count: int, rng: np.random.Generator) -> Sequences:
    """Return random users with examples, up to the one who reaches `max_event_count`."""
    users = rng.permutation(np.unique(find_examples(log).users))
    lengths = log.lengths[users]
    return log[np.sort(users[np.cumsum(lengths) - lengths < max_event_count])].compact()


def _get_histories(log: Sequences, examples: Examples) -> Sequences:
    histories = get_prefixes(log, examples, log.lengths.max())
    if TIME not in log.columns:
        return histories
    times = log.columns[TIME][log.starts[examples.users] + examples.positions]
    return dataclasses.replace(histories, request_times=times)


def _join_logs(logs: list[Sequences]) -> Sequences:
    return Sequences.from_lengths(
        np.concatenate([log.items() for log in logs]),
        np.concatenate([log.lengths for log in logs]),
        np.concatenate([log.users for log in logs]),
        {name: np.concatenate([log.get_column(name) for log in logs]) for name in logs[0].columns},
    )


def generate_labelled_copies(
    source: Sequences, label_histories: Labeler, config: Distillation, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the `events` of each copy of the compact `source`, and their examples' labels."""
    examples = find_examples(source)
    indices = source.starts[examples.users] + examples.positions
    real_items = source.events[indices]
    items, weights = label_histories(_get_histories(source, examples))
    weights *= items != real_items[:, None]
    copies = []
    for _ in range(config.copies):
        replaced_mask = (rng.random(len(indices)) < config.replace_rate) & weights.any(axis=1)
        draws = items[np.arange(len(items)), draw_columns(weights, rng)]
        events = source.events.copy()
        events[indices[replaced_mask]] = draws[replaced_mask]
        histories = _get_histories(dataclasses.replace(source, events=events), examples)
        copies.append((events, *label_histories(histories)))
    names = "events", "items", "weights"
    return dict(zip(names, map(np.stack, zip(*copies, strict=True)), strict=True))


def load_distillation_data(
    directory: RunDirectory,
    stage: int,
    config: Distillation,
    log: Sequences,
    seed: int,
    get_labeler: Callable[[], Labeler],
    is_resuming: bool,
) -> tuple[Sequences, SoftTargets]:
    """Return `log` followed by its generated copies, which the run stores in order to resume."""
    rng = np.random.default_rng([seed, stage])
    source = _sample_users(log, -(-config.max_events // config.copies), rng)
    path = directory.path / f"soft_targets_{stage}.safetensors"
    if not (is_resuming and run_on_leader(path.exists)):
        label_histories = get_labeler()
        logger.info(
            "The teacher labels %s generated events.", f"{config.copies * len(source.events):,}"
        )
        generated = generate_labelled_copies(source, label_histories, config, rng)
        directory.write_on_leader(lambda: save_arrays(path, generated))
    arrays = load_arrays(path)
    joined = _join_logs([log, *(dataclasses.replace(source, events=x) for x in arrays["events"])])
    examples = find_examples(joined)
    examples = examples.select(examples.users >= len(log))
    items, weights = (np.concatenate(arrays[name]) for name in ("items", "weights"))
    totals = weights.sum(axis=1, keepdims=True)
    # A history that leaves the teacher no eligible item keeps its own next event.
    rows = np.full(len(joined.events), -1, np.int32)
    rows[joined.starts[examples.users] + examples.positions] = np.where(
        totals[:, 0] > 0, np.arange(len(items)), -1
    )
    return joined, SoftTargets(rows, items, weights / totals.clip(1))
