import dataclasses

import numpy as np
import pytest
from builders import TINY_DEFAULT_GIN

from soda_jax import SodaError, load_recipe
from soda_jax.config.budget import plan_sizes, restore_sizes
from soda_jax.config.gin_writer import format_recipe, pin_settings
from soda_jax.config.sizing import resolve_auto_settings, resolve_sizes
from soda_jax.data.dataset import Dataset


def create_placeholder_dataset(item_count, user_count, length):
    labels, events = [""] * item_count, np.zeros(length * user_count, np.int32)
    return Dataset(labels, labels, labels, [""] * user_count, np.full(user_count, length), events)


SPARSE, DENSE = (
    create_placeholder_dataset(12_000, 20_000, 9),
    create_placeholder_dataset(3000, 2000, 500),
)


def resolve_default(dataset, **settings):
    return resolve_auto_settings(load_recipe(**settings), dataset)


@pytest.fixture(autouse=True)
def set_two_cpus(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)


@pytest.mark.parametrize(
    ("item_count", "expected"),
    [(3, (1, 32)), (900, (1, 96)), (12_101, (1, 1024)), (20_000, (2, 64)), (10**7, (2, 928))],
)
def test_shrink_to_catalogue_leaves_room_in_every_group(item_count, expected):
    config = load_recipe().tokenizer.shrink_to_catalogue(item_count)
    assert (config.levels, config.codebook_size) == expected


def test_plan_sizes_does_not_read_the_log_when_every_size_is_given():
    assert plan_sizes(resolve_default(SPARSE), dataset=None) == {}


def test_dense_log_gets_a_longer_deeper_model_and_less_dropout():
    sparse, dense = (resolve_default(dataset).generator for dataset in (SPARSE, DENSE))
    assert (sparse.max_history, sparse.layers, dense.max_history, dense.layers) == (20, 1, 100, 2)
    assert sparse.item_dropout > 5 * dense.item_dropout > 0


def test_larger_budget_buys_a_larger_model_only_for_a_log_that_supports_it():
    sparse, dense = (resolve_default(x, BUDGET_MINUTES=300).generator for x in (SPARSE, DENSE))
    assert sparse == resolve_default(SPARSE).generator
    assert (dense.max_history, dense.layers) == (380, 3)


def test_more_cpus_buy_more_epochs(monkeypatch):
    epochs = resolve_default(SPARSE, BUDGET_MINUTES=2).epochs
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    assert resolve_default(SPARSE, BUDGET_MINUTES=2).epochs > 2 * epochs


def test_small_budget_shortens_the_epochs_in_proportion():
    short, double = (resolve_default(DENSE, BUDGET_MINUTES=minutes) for minutes in (1, 2))
    assert short.epochs == double.epochs == 4
    assert double.most_steps == pytest.approx(2 * short.most_steps, abs=1)
    assert 0 < double.most_steps < DENSE.example_count / double.batch_size


def test_resolve_auto_settings_preserves_explicit_sizes():
    recipe = load_recipe("default.gin", TINY_DEFAULT_GIN)
    assert resolve_sizes(recipe, DENSE)[1] == {}


@pytest.mark.parametrize("has_gin_text", [True, False])
def test_pinned_gin_text_repeats_the_sizes_on_other_devices(has_gin_text, tmp_path, monkeypatch):
    recipe = load_recipe(BUDGET_MINUTES=2)
    recipe = recipe if has_gin_text else dataclasses.replace(recipe)
    expected, sizes = resolve_sizes(recipe, DENSE)
    (tmp_path / "config.gin").write_text(pin_settings(format_recipe(recipe), recipe, sizes))
    monkeypatch.setattr("os.process_cpu_count", lambda: 256)
    assert resolve_auto_settings(recipe, DENSE) != expected
    assert resolve_auto_settings(load_recipe(str(tmp_path / "config.gin")), DENSE) == expected


def test_restore_sizes_repeats_recorded_settings_on_other_devices(monkeypatch):
    expected = resolve_default(DENSE)
    monkeypatch.setattr("os.process_cpu_count", lambda: 256)
    settings = expected.get_settings()
    actual, _ = resolve_sizes(load_recipe(), DENSE, lambda sizes: restore_sizes(sizes, settings))
    assert actual == expected != resolve_default(DENSE)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--budget_minutes=0"], "set it above 0"),
        (["--budget_minutes=inf"], "budget_minutes is 'inf'"),
        (["--budget_minutes=5", "--gin_file=tiger.gin"], "set EPOCHS instead"),
    ],
)
def test_train_rejects_invalid_budget(run_failing_command, tmp_path, flags, expected):
    assert expected in run_failing_command("train", "--data=data", f"--out={tmp_path}", *flags)


def test_load_recipe_rejects_budget_without_open_sizes():
    with pytest.raises(SodaError, match="BUDGET_MINUTES has no effect"):
        load_recipe("default.gin", TINY_DEFAULT_GIN, BUDGET_MINUTES=5)
