"""Tests of training on the IDs of several tokenizer checkpoints."""

import dataclasses

import numpy as np
import pytest
from builders import (
    TINY_GIN,
    assert_same_metrics,
    assert_same_models,
    create_small_shop,
    read_semantic_ids,
)

from soda_jax import SodaError, load_recipe, train
from soda_jax.config.sizing import resolve_tokenizer
from soda_jax.runs.metrics_log import read_metrics
from soda_jax.training import pretraining
from soda_jax.training.loop import TrainingLoop
from soda_jax.training.steps import run_recommender_step
from soda_jax.training.validation import Validator
from soda_jax.workflows.run_store import RunStore

RECIPE = load_recipe(
    *("tiger.gin", "one_pass.gin", "id_checkpoints.gin", TINY_GIN),
    **{"Pretraining.id_checkpoints": 3, "Pretraining.id_checkpoint_every": 4},
    **{"pretrain/AdamW.learning_rate": 1e-2},  # Fast enough for 4 tiny epochs to move some IDs.
)


@dataclasses.dataclass
class RecordedIds:
    """The ID tables that each part of a run saw, in order."""

    by_pretraining_epoch: dict = dataclasses.field(default_factory=dict)
    training: list = dataclasses.field(default_factory=list)
    validation: list = dataclasses.field(default_factory=list)


@pytest.fixture(scope="module")
def recorded_run(shop_data, tmp_path_factory):
    run, recorded, lines = tmp_path_factory.mktemp("rotation") / "run", RecordedIds(), []
    run_epoch, score_model = TrainingLoop.run_epoch, Validator.score_model
    assign_ids = pretraining.assign_ids

    def record_assignment(*arguments):
        assignment = assign_ids(*arguments)
        recorded.by_pretraining_epoch[len(lines) + 1] = assignment.ids
        return assignment

    def record_epoch(loop, spec, *arguments, **options):
        if spec.step is run_recommender_step:
            recorded.training.append(np.array(spec.inputs.catalogue.ids))
        return run_epoch(loop, spec, *arguments, **options)

    def record_validation(validator, model, catalogue):
        recorded.validation.append(np.array(catalogue.ids))
        return score_model(validator, model, catalogue)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretraining, "assign_ids", record_assignment)
        patch.setattr(TrainingLoop, "run_epoch", record_epoch)
        patch.setattr(Validator, "score_model", record_validation)
        train(shop_data, run, RECIPE, cache_directory=run.parent, metrics_callback=lines.append)
    return run, recorded


def test_train_rotates_through_checkpoints_and_ends_on_final_ids(recorded_run):
    run, recorded = recorded_run
    earlier, final = recorded.by_pretraining_epoch, read_semantic_ids(run)
    assert list(earlier) == [2, 6]
    assert len({ids.tobytes() for ids in (earlier[2], earlier[6], final)}) == 3
    expected = [earlier[6], final, earlier[2], earlier[6], final]
    np.testing.assert_array_equal(recorded.training, expected)
    shares = [line["earlier_ids"] for line in read_metrics(run) if line["stage"]]
    assert shares == [np.any(ids != final, axis=1).mean() for ids in expected]


def test_train_validates_on_final_ids(recorded_run):
    run, recorded = recorded_run
    np.testing.assert_array_equal(recorded.validation, [read_semantic_ids(run)] * 5)


def test_train_resumes_rotation_bit_identically(shop_data, recorded_run, tmp_path, monkeypatch):
    # Before, between and after the two checkpoints, and in the recommender's stage.
    interruptions = [("tokenizer", 2), ("tokenizer", 7), ("recommender", 1), ("recommender", 3)]

    def interrupt_training(line):
        if interruptions and (line["phase"], line["epoch"]) == interruptions[0]:
            interruptions.pop(0)
            raise KeyboardInterrupt

    def save_after_epoch(loop, state, is_last_epoch):
        save_if_due(loop, state, is_last_epoch or loop.progress.epoch in (1, 2, 6))

    save_if_due = TrainingLoop.save_if_due
    monkeypatch.setattr(TrainingLoop, "save_if_due", save_after_epoch)
    while interruptions:
        with pytest.raises(KeyboardInterrupt):
            train(shop_data, tmp_path, RECIPE, metrics_callback=interrupt_training)
    train(shop_data, tmp_path, RECIPE)
    assert_same_models(tmp_path, recorded_run[0])
    assert_same_metrics(tmp_path, recorded_run[0])


def test_train_takes_earlier_ids_from_stage_cache(shop_data, recorded_run, tmp_path):
    run, _ = recorded_run
    train(shop_data, tmp_path, RECIPE, cache_directory=run.parent)
    assert {line["phase"] for line in read_metrics(tmp_path)} == {"recommender"}
    assert_same_models(tmp_path, run)


@pytest.mark.slow
def test_stacked_trials_keep_their_own_ids(shop_data, recorded_run, tmp_path):
    frozen_pretraining = dataclasses.replace(RECIPE.pretraining, id_checkpoints=1)
    recipes = [RECIPE, dataclasses.replace(RECIPE, pretraining=frozen_pretraining)]
    runs = RunStore(tmp_path, shop_data).train_recipes(recipes, blocking=True).runs
    rotated, frozen, expected = (
        [line["loss"] for line in read_metrics(run) if line["stage"]]
        for run in (*runs, recorded_run[0])
    )
    assert rotated == pytest.approx(expected, rel=1e-3)
    assert frozen != pytest.approx(expected, rel=1e-3)
    np.testing.assert_array_equal(*map(read_semantic_ids, runs))


@pytest.mark.parametrize(
    ("gin_files", "macros", "expected"),
    [
        (["soda_tiger.gin"], {}, "add ablations/no_alternation.gin"),
        (["tiger.gin", "kmeans.gin"], {}, "no tokenizer is pretrained"),
        (["tiger.gin", "ablations/lsh_ids.gin"], {}, "no tokenizer is pretrained"),
        (["sasrec.gin"], {}, "no tokenizer is pretrained"),
        (["tiger.gin"], {"TOKENIZER_EPOCHS": 20}, "TOKENIZER_EPOCHS above 20"),
        (["tiger.gin"], {"Pretraining.id_checkpoints": 0}, "positive integer"),
    ],
)
def test_load_recipe_rejects_contradictory_id_checkpoints(gin_files, macros, expected):
    with pytest.raises(SodaError, match=expected):
        load_recipe(*gin_files, "id_checkpoints.gin", **macros)


def test_load_recipe_rejects_interval_with_one_checkpoint():
    with pytest.raises(SodaError, match="id_checkpoints is 1"):
        load_recipe("tiger.gin", **{"Pretraining.id_checkpoint_every": 2})


def test_resolve_tokenizer_rejects_id_checkpoints_with_imported_ids():
    shop = create_small_shop()
    codes = np.column_stack(np.divmod(np.arange(len(shop.item_ids), dtype=np.int32), 32))
    with pytest.raises(SodaError, match="no tokenizer is pretrained"):
        resolve_tokenizer(RECIPE, dataclasses.replace(shop, codes=codes))
