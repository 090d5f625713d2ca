"""Tests of generated histories, their soft targets, and the stage that trains on them."""

import dataclasses
import types

import builders
import jax
import numpy as np
import pytest
from builders import TINY_DEFAULT_GIN, TINY_GIN, assert_same_models
from scipy.special import log_softmax

from soda_jax import Recommender, SodaError, load_recipe, train
from soda_jax.config.schedule import Distillation
from soda_jax.data.batches import build_target_batch
from soda_jax.data.soft_targets import draw_columns
from soda_jax.data.training_batches import TrainingBatches, find_examples
from soda_jax.models.backbone import DecodedTargets
from soda_jax.objectives.forward import Forward
from soda_jax.objectives.tiger import NextItem
from soda_jax.runs.directory import RunDirectory
from soda_jax.runs.metrics_log import read_best_validation
from soda_jax.training.metrics_writer import MetricsWriter
from soda_jax.workflows import train as train_module
from soda_jax.workflows.distillation import load_distillation_data

LOG = builders.create_timed_log(200, 6)


def label_by_latest_item(histories):
    """A teacher that gives the next two item indices 75% and 25%."""
    latest_items = histories.take_latest(1).items()[:, None]
    items = np.int32((latest_items + np.array([1, 2])) % builders.ITEM_COUNT)
    return items, np.tile(np.float32([1, 1 / 3]), (len(items), 1))


def load_data(path, labeler=label_by_latest_item, **settings):
    config = Distillation(**{"copies": 2} | settings)
    return load_distillation_data(RunDirectory(path), 0, config, LOG, 0, lambda: labeler, False)


def load_student(teacher, *gin_files, **settings):
    settings = {"TEACHER": str(teacher), "Distillation.copies": 1, "EPOCHS": 2} | settings
    return load_recipe(*gin_files, **settings)


def test_draw_columns_follows_the_weights():
    columns = draw_columns(np.tile([0, 1, 0, 3.0], (20_000, 1)), np.random.default_rng(0))
    assert np.bincount(columns) / 20_000 == pytest.approx([0, 0.25, 0, 0.75], abs=0.01)


def test_copies_replace_the_given_share_of_targets_with_other_items(tmp_path):
    log, _ = load_data(tmp_path, replace_rate=0.6)
    assert log[: len(LOG)].to_lists() == LOG.to_lists()
    source = LOG[np.unique(find_examples(LOG).users)].compact()
    examples, copies = find_examples(source), log[len(LOG) :].items().reshape(2, -1)
    indices = source.starts[examples.users] + examples.positions
    changed_mask = copies != source.events
    assert changed_mask[:, indices].mean() == pytest.approx(0.6, abs=0.07)
    assert not np.delete(changed_mask, indices, axis=1).any()
    assert (copies[0] != copies[1]).any()


def test_max_events_limits_the_copies(tmp_path):
    log, _ = load_data(tmp_path, max_events=100)
    assert 100 <= len(log.events) - len(LOG.events) < 100 + 2 * 6


def test_batches_pair_each_generated_history_with_its_own_labels(tmp_path):
    log, soft_targets = load_data(tmp_path)
    (batch,) = builders.build_epoch(TrainingBatches(log, 6, 10**4, True, soft_targets=soft_targets))
    hard_mask = batch.target_mask & (batch.soft_probabilities[..., 0] == 1)
    soft_mask = batch.target_mask & ~hard_mask
    examples = find_examples(LOG)
    real_targets = LOG.events[LOG.starts[examples.users] + examples.positions]
    assert sorted(batch.soft_items[hard_mask, 0]) == sorted(real_targets)
    latest_items = np.take_along_axis(batch.items, batch.target_slots, axis=1)[soft_mask]
    offsets = (batch.soft_items[soft_mask] - latest_items[:, None]) % builders.ITEM_COUNT
    assert offsets.tolist() == [[1, 2]] * 2 * len(real_targets)
    first_mask = batch.targets == batch.soft_items[..., 0]
    assert first_mask[soft_mask].mean() == pytest.approx(0.75, abs=0.07)
    assert first_mask[hard_mask].all()


def test_history_without_eligible_items_keeps_its_target(tmp_path):
    def label_nothing(histories):
        return np.zeros((len(histories), 2), np.int32), np.zeros((len(histories), 2), np.float32)

    assert (load_data(tmp_path, label_nothing)[1].rows == -1).all()


@pytest.mark.parametrize("group_count", [1, 3])
def test_next_item_with_soft_targets_has_the_expectation_of_drawn_targets(group_count):
    rng, catalogue = np.random.default_rng(0), builders.create_catalogue()
    items, p = np.arange(40, dtype=np.int32), rng.dirichlet(np.ones(40)).astype(np.float32)
    # A level's logits depend on the earlier codes of its group, as a decoder's do.
    table, (first, second, _) = rng.normal(size=(3, 25, 5)), catalogue.ids.T * (group_count == 1)
    logits = np.stack([table[0, 0 * first], table[1, first], table[2, 5 * first + second]], axis=1)
    model = types.SimpleNamespace(backbone=types.SimpleNamespace(group_count=group_count))

    def compute_loss(target, target_logits):
        batch = build_target_batch(items[None, :1], items[None, :1], np.ones((1, 1), bool))
        batch = batch._replace(soft_items=items[None, None], soft_probabilities=p[None, None])
        forward = Forward(None, model, builders.copy_to_device(catalogue), batch)
        vars(forward).update(decoded=DecodedTargets(target_logits[None]), targets=target[None])
        return NextItem()(forward)

    losses = jax.jit(jax.vmap(compute_loss))(items, np.float32(logits))
    log_q = np.take_along_axis(log_softmax(logits, axis=-1), catalogue.ids[..., None], -1)
    hard_losses = -log_q.mean(axis=(1, 2))
    assert p @ losses == pytest.approx(p @ hard_losses, rel=1e-5)
    assert np.var(losses) < np.var(hard_losses)


def test_student_learns_from_a_finished_run_and_resumes_without_it(
    shop_data, default_run, tmp_path, monkeypatch
):
    settings = {"Distillation.candidates": 20, "Distillation.max_events": 4000}
    recipe = load_student(default_run, "generator.gin", TINY_DEFAULT_GIN, **settings)
    train(shop_data, tmp_path / "whole", recipe)
    line = read_best_validation(tmp_path / "whole")
    assert line["examples"] > builders.create_small_shop().example_count + 1000
    assert line["valid_ndcg@10"] > 0.5 * read_best_validation(default_run)["valid_beam_ndcg@10"]

    def close_and_interrupt(writer, close=MetricsWriter.close):
        close(writer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsWriter, "close", close_and_interrupt)
        train(shop_data, tmp_path / "resumed", recipe)
    monkeypatch.delattr(train_module, "resolve_teacher")
    train(shop_data, tmp_path / "resumed", recipe)
    assert_same_models(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("method", [("tiger.gin", TINY_GIN), ("sasrec.gin",), ("rpg.gin",)])
def test_any_backbone_trains_and_refits_with_a_nested_teacher(shop_data, tmp_path, method):
    teacher = tmp_path / "teacher.gin"
    teacher.write_text("include 'sasrec.gin'\nEPOCHS = 1\n")
    train(shop_data, tmp_path / "run", load_student(teacher, *method, "distill.gin"), refit=True)
    assert len(list(tmp_path.glob("run/**/teacher-*/run.json"))) == 1
    assert len(Recommender(tmp_path / "run").recommend([["P001"]])[0].items) == 10


@pytest.mark.parametrize(
    ("teacher", "expected"),
    [
        ("generator.gin", "has a teacher too"),
        ("missing", "has no run.json"),
        (builders.FIXTURES / "format_6/default", "trained on other data"),
    ],
)
def test_train_rejects_invalid_teacher_before_writing(shop_data, tmp_path, teacher, expected):
    with pytest.raises(SodaError, match=expected):
        train(shop_data, tmp_path, load_student(teacher, "generator.gin"))
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("settings", [{"copies": 0}, {"replace_rate": 1.5}])
def test_distillation_rejects_invalid_settings(settings):
    with pytest.raises(SodaError, match=next(iter(settings))):
        dataclasses.replace(Distillation(), **settings)
