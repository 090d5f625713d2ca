import dataclasses
import json
import shutil

import pytest
from builders import FIXTURES

from soda_jax import (
    History,
    Recommender,
    SodaError,
    add_items,
    evaluate,
    load_recipe,
    semantic_ids,
    train,
)
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.data.dataset import Dataset
from soda_jax.data.synthetic import generate_synthetic_dataset
from soda_jax.runs.migrations import migrate_dataset
from soda_jax.workflows.run_store import RunStore

FINISHED_RUNS = (
    *("format_1/run", "format_2/sasrec", "format_2/etegrec"),
    *("format_3/default", "format_4/default", "format_5/default", "format_6/default"),
    *("format_7/default", "format_8/default"),
)


def copy_run(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "run")


def read_expected(run):
    return json.loads((run / "answers.json").read_text())


def assert_recommends_as_recorded(recommender, expected):
    history = History(expected["history"], expected.get("times"))
    (recommendations,) = recommender.recommend([history])
    assert recommendations.items == expected["items"]
    assert recommendations.scores == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_released_run_recommends_and_evaluates_as_recorded(name):
    run = FIXTURES / name
    recommender, expected = Recommender(run), read_expected(run)
    assert_recommends_as_recorded(recommender, expected)
    results = evaluate(recommender, data=run.parent / "data", baselines=False)
    assert results["recall@10"] == pytest.approx(expected["recall@10"])


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_train_recognizes_a_released_run_by_its_config(name, tmp_path):
    run = copy_run(name, tmp_path)
    train((FIXTURES / name).parent / "data", run, load_recipe(str(run / "config.gin")))
    assert (run / "run.json").read_text() == (FIXTURES / name / "run.json").read_text()


def test_released_update_keeps_log_attributes_and_withdrawals():
    run = FIXTURES / "format_8/default"
    recommender = Recommender(run)
    (result,) = recommender.recommend([recommender.get_history("u7")], filter=["price>=39"])
    assert result.items == read_expected(run)["user_items"]
    assert recommender.recommend([[]], allow=["i3", "i4"])[0].items == ["i4"]


@pytest.mark.parametrize("version", [2, 4, 5, 6, 7])
def test_train_resumes_a_released_checkpoint(version, tmp_path):
    run, lines = copy_run(f"format_{version}/unfinished", tmp_path), []
    data, recipe = FIXTURES / f"format_{version}/data", load_recipe(str(run / "config.gin"))
    train(data, run, recipe, metrics_callback=lines.append)
    expected = read_expected(run)["later_losses"]
    assert [line["loss"] for line in lines] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["format_1/run", "format_3/default"])
def test_released_run_is_intact_after_add_items_rewrites_its_manifest(name, tmp_path, monkeypatch):
    run = copy_run(name, tmp_path)
    monkeypatch.chdir((FIXTURES / name).parent)  # The fixtures record their data as `data`.
    add_items(run, vectors=Dataset.load("data").vectors[:1], items={"id": ["new"]})
    add_items(run, withdraw=["new"])
    assert json.loads((run / "run.json").read_text())["format_version"] == 8
    assert_recommends_as_recorded(Recommender(run), read_expected(run))
    *trained_ids, new_id = semantic_ids(run)["semantic_id"].to_pylist()
    assert trained_ids == semantic_ids(FIXTURES / name)["semantic_id"].to_pylist()
    assert new_id not in trained_ids


def test_released_run_of_a_custom_backbone_does_not_load_as_the_stock_class(tmp_path):
    path = copy_run("format_4/default", tmp_path) / "run.json"
    path.write_text(path.read_text().replace('"GeneratorConfig"', '"UserConfig"'))
    with pytest.raises(SodaError, match="UserConfig is not defined"):
        Recommender(path.parent)


def test_migrate_dataset_recovers_the_categories_from_the_texts():
    released = Dataset.load(FIXTURES / "format_4/data")
    assert released.categories is None
    expected = list(generate_synthetic_dataset(1).categories)
    assert list(migrate_dataset(released).categories) == expected
    assert list(Dataset.load(FIXTURES / "format_5/data").categories) == expected


def test_run_store_reuses_a_released_run_only_for_equal_settings(tmp_path):
    run = shutil.copytree(FIXTURES / "format_4/default", tmp_path / "runs/0123456789ab")
    store, recipe = (
        RunStore(tmp_path, FIXTURES / "format_4/data"),
        load_recipe(str(run / "config.gin")),
    )
    assert store.get_run_path(recipe) == run
    assert store.get_run_path(dataclasses.replace(recipe, dropout=0.2)) != run


def test_train_rejects_resuming_a_released_run_with_a_later_setting(tmp_path):
    run = copy_run("format_6/unfinished", tmp_path)
    recipe = load_recipe(str(run / "config.gin"))
    recipe = dataclasses.replace(recipe, vectors=dataclasses.replace(recipe.vectors, raw=True))
    with pytest.raises(SodaError, match="raw = False, not True"):
        train(FIXTURES / "format_6/data", run, recipe)


def test_train_rejects_resuming_a_released_run_with_a_later_loss_setting(tmp_path):
    run = copy_run("format_6/unfinished", tmp_path)
    recipe = resolve_recipe(
        [str(run / "config.gin")], ["Soda.plus_distance=True"], allow_inactive=True
    )
    with pytest.raises(SodaError, match="plus_distance = False, not True"):
        train(FIXTURES / "format_6/data", run, recipe)
