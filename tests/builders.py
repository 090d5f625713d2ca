"""Small models and data that several test files share."""

import collections
import contextlib
import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest

from soda_jax.cli.main import main
from soda_jax.config.gin_loader import load_recipe
from soda_jax.data.epoch_plan import plan_item_epoch
from soda_jax.data.sequences import Sequences
from soda_jax.data.synthetic import generate_synthetic_dataset
from soda_jax.layers.t5 import T5Config
from soda_jax.layers.weights import Weights
from soda_jax.models.catalogue import Catalogue, CatalogueSizes, Popularity
from soda_jax.models.generator_config import GeneratorConfig
from soda_jax.models.sequence_model import HeadSizes, SequenceModel
from soda_jax.retrieval.scorers import Query, ScorerFitInputs
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.item_tables import load_items
from soda_jax.runs.metrics_log import read_metrics
from soda_jax.tokenization.rq_vae import RqVaeConfig
from soda_jax.training.epoch import select_step
from soda_jax.workflows.train import train

Event = collections.namedtuple("Event", "item time is_target")
FIXTURES = Path(__file__).parent / "fixtures"
TINY_GIN = str(FIXTURES / "tiny.gin")
TINY_DEFAULT_GIN = str(FIXTURES / "tiny_default.gin")
SODA_GIN = str(FIXTURES / "one_pass_soda.gin")
ITEM_COUNT, MAX_HISTORY, LATENT_DIM = 40, 6, 4
SIZES = CatalogueSizes(ITEM_COUNT, id_length=3, codebook_size=5, vector_dim=7)
T5_CONFIG = T5Config(16, 2, 4, 24, encoder_layers=2, decoder_layers=2, precision="float32")
LAYOUTS = {
    "published": GeneratorConfig(T5_CONFIG, MAX_HISTORY),
    "user_tokens": GeneratorConfig(T5_CONFIG, MAX_HISTORY, user_buckets=3, pointer=True),
    "one_pass": GeneratorConfig(
        T5_CONFIG, MAX_HISTORY, one_pass=True, item_vectors=True, user_buckets=3
    ),
    "pointer": GeneratorConfig(
        T5_CONFIG, MAX_HISTORY, one_pass=True, item_vectors=True, item_embeddings=30, pointer=True
    ),
}


def get_shared_file(name):
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def get_exit_status(*arguments):
    return main([str(argument) for argument in arguments])


def assert_same_models(run, other_run):
    def read_model_files(directory):
        paths = [*directory.glob("*.safetensors"), directory / "items.parquet"]
        return {path.name: path.read_bytes() for path in paths}

    files, other_files = read_model_files(run), read_model_files(other_run)
    assert {"recommender.safetensors", "vectors.safetensors"} <= files.keys() == other_files.keys()
    assert [name for name in files if files[name] != other_files[name]] == []


def assert_same_metrics(run, other_run):
    """Assert that `metrics.jsonl` is equal except for the durations."""
    lines, other_lines = (
        [line | {"seconds": 0} for line in read_metrics(path)] for path in (run, other_run)
    )
    assert [line.pop("phase") for line in lines] == [line.pop("phase") for line in other_lines]
    # A float32 sum depends on where a checkpoint has split it.
    assert lines == [pytest.approx(line, rel=1e-5) for line in other_lines]


def list_batches(plan):
    batches = plan.build_steps(0, plan.step_count)
    return [select_step(batches, index) for index in range(plan.step_count)]


def build_epoch(source, seed=0):
    return list_batches(source.plan_epoch(np.random.default_rng(seed)))


def build_item_batch(items):
    return list_batches(plan_item_epoch(items, len(items), np.random.default_rng(0)))[0]


def load_tiny_default(**settings):
    """With a single validation, validation targets cannot select an epoch."""
    return load_recipe("default.gin", TINY_DEFAULT_GIN, **settings)


def train_on_dataset(dataset, directory, recipe):
    dataset.save(directory / "data")
    train(directory / "data", directory / "run", recipe, refit=False)
    return directory / "run"


def read_semantic_ids(run):
    return load_items(RunDirectory(run)).semantic_ids


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives the name of each program that is compiled or loaded."""
    names = []

    def record_event(event, duration_secs, **attributes):
        if event.endswith("/backend_compile_duration"):
            names.append(attributes["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def copy_to_device(tree):
    return jax.tree.map(jax.numpy.asarray, tree)


def create_random_weights(build, seed=0):
    rng, abstract = np.random.default_rng(seed), Weights.create_abstract(build)
    return abstract.replace_arrays(
        {
            name: rng.normal(name.endswith("scale"), 0.3, array.shape).astype(np.float32)
            for name, array in abstract.arrays.items()
        }
    )


@functools.cache
def create_model(layout, has_item_head=False):
    config, heads = LAYOUTS[layout], HeadSizes(LATENT_DIM, SIZES.vector_dim, has_item_head)
    return create_random_weights(lambda rngs: SequenceModel(config.build(SIZES, rngs), heads, rngs))


def create_tokenizer(**settings):
    config = RqVaeConfig(
        (6, LATENT_DIM), SIZES.id_length - 1, SIZES.codebook_size, precision="float32", **settings
    )
    return create_random_weights(lambda rngs: config.build(SIZES.vector_dim, rngs))


def create_catalogue():
    rng = np.random.default_rng(1)
    shape = (SIZES.codebook_size,) * SIZES.id_length
    ids = np.stack(np.unravel_index(rng.permutation(np.prod(shape))[:ITEM_COUNT], shape), axis=1)
    return Catalogue(
        rng.normal(0, 0.4, (ITEM_COUNT, SIZES.vector_dim)).astype(np.float32),
        ids.astype(np.int32),
        popularity=Popularity.from_order(rng.permutation(ITEM_COUNT).astype(np.int32)),
    )


def create_random_log(user_count, max_length, seed=0, item_count=ITEM_COUNT):
    rng = np.random.default_rng(seed)
    return create_sequences(
        [rng.integers(item_count, size=rng.integers(1, max_length + 1)) for _ in range(user_count)]
    )


def create_timed_log(user_count, max_length, seed=0):
    """Generate baskets, whole seconds apart, in which a fifth of the events are no targets."""
    log, rng = create_random_log(user_count, max_length, seed), np.random.default_rng(seed)
    gaps = rng.integers(1, 1000, len(log.events)) * (rng.random(len(log.events)) < 0.4)
    times = np.concatenate([np.cumsum(part) for part in np.split(gaps, log.starts[1:])]) * 10**6
    columns = {"time": times, "is_target": rng.random(len(times)) < 0.8}
    return dataclasses.replace(log, columns=columns)


def list_events(log):
    """Return each sequence of a timed log as a list of records."""
    columns = log.events, log.columns["time"] / 10**6, log.columns["is_target"]
    events = [Event(*values) for values in zip(*(x.tolist() for x in columns), strict=True)]
    return [events[start:][:length] for start, length in zip(log.starts, log.lengths, strict=True)]


def create_sequences(histories):
    return Sequences.from_lists(histories, map(str, range(len(histories))))


def compute_scorer_features(scorer, training, histories, content=None):
    """Return the features of every item, for a scorer that reads neither the model nor times."""
    tables = scorer.fit(ScorerFitInputs(training, ITEM_COUNT, content, None))
    items = np.tile(np.arange(ITEM_COUNT), (len(histories), 1))

    @jax.jit
    def compute_features(tables, history):
        return scorer.features(tables, Query(None, None, None, history, *[None] * 4), items)

    return jax.device_get(compute_features(tables, histories.to_newest_first(32)))


def create_small_shop():
    """Generate a dataset with bag-of-words vectors, which needs no text encoder."""
    shop = generate_synthetic_dataset(400)
    words = sorted({word for text in shop.texts for word in text.split()})
    vectors = [[text.split().count(word) for word in words] for text in shop.texts]
    return dataclasses.replace(shop, vectors=np.array(vectors, np.float32))
