"""Tests that every shipped gin file trains, on a small dataset."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from builders import (
    SODA_GIN,
    TINY_GIN,
    create_small_shop,
    get_exit_status,
    read_semantic_ids,
    train_on_dataset,
)

from soda_jax import Recommender, SodaError, semantic_ids, train
from soda_jax.config.gin_files import SHIPPED_DIRECTORY
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.data.synthetic import generate_synthetic_dataset
from soda_jax.evaluation.held_out import HeldOutSet
from soda_jax.io.arrays import load_arrays
from soda_jax.runs.metrics_log import read_metrics
from soda_jax.workflows import vector_stage

REGULARIZERS = {"collaborative_regularizer", "diversity_regularizer"}
ALIGNMENTS = {"sequence_item_alignment", "preference_semantic_alignment"}
AUXILIARY_LOSSES = REGULARIZERS | ALIGNMENTS | {"soda"}
LATENT_HEAD, BOTH_HEADS = {"history_projection"}, {"history_projection", "preference_projection"}
# Gin files, the auxiliary losses of the tokenizer and of the recommender, and the model's heads.
CASES = [
    (["tiger.gin", "t5x_recipe.gin", "kmeans.gin"], set(), set(), set()),
    (
        ["soda_tiger.gin", "ablations/no_alternation.gin", "ablations/lsh_ids.gin"],
        set(),
        {"soda"},
        LATENT_HEAD,
    ),
    ([SODA_GIN, "small_catalogue.gin", "ablations/no_negative.gin"], set(), {"soda"}, LATENT_HEAD),
    ([SODA_GIN, "ablations/no_loss.gin"], set(), set(), set()),
    ([SODA_GIN, "ablations/tokenizer_loss.gin"], {"soda"}, {"soda"}, LATENT_HEAD),
    (
        ["tiger.gin", "one_pass.gin", "t5_large.gin", "ablations/random_ids.gin"],
        set(),
        set(),
        set(),
    ),
    (["soda_letter.gin", "one_pass.gin"], REGULARIZERS, {"soda"}, LATENT_HEAD),
    (["soda_etegrec.gin", "adamw.gin"], ALIGNMENTS, ALIGNMENTS | {"soda"}, BOTH_HEADS),
]


@pytest.fixture(scope="module")
def stage_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("stage_cache")


@pytest.fixture(scope="module")
def sasrec_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sasrec")
    data, run = directory / "data", directory / "run"
    generate_synthetic_dataset(user_count=3000).save(data)
    flags = "--gin_file=sasrec.gin", "--gin.EPOCHS=6"
    assert get_exit_status("train", "--data", data, "--out", run, *flags) == 0
    return run


def test_cases_cover_all_shipped_gin_files():
    shipped_files = {
        path.relative_to(SHIPPED_DIRECTORY).as_posix() for path in SHIPPED_DIRECTORY.rglob("*.gin")
    }
    included_files = {
        "base.gin",
        "letter.gin",
        "etegrec.gin",
        "parts/alternation.gin",
        "parts/id_sets.gin",
        "parts/rescoring.gin",
        "parts/soda.gin",
        "t5_small.gin",
        "t5_base.gin",
    }
    tested_files = {name for gin_files, *_ in CASES for name in gin_files} - {SODA_GIN}
    separately_tested_files = {
        *("sasrec.gin", "gru4rec.gin", "bert4rec.gin", "rpg.gin", "id_sets.gin", "tiger_paper.gin"),
        *("default.gin", "generator.gin", "distill.gin", "rescored_t5.gin", "id_checkpoints.gin"),
        *("soft_code_targets.gin", "ablations/plus_distance.gin"),
    }
    assert shipped_files == tested_files | included_files | separately_tested_files


@pytest.mark.slow
def test_tiger_paper_trains_for_total_steps_without_validation(shop_data, tmp_path):
    overrides = ["EPOCHS=None", "Recipe.total_steps=6", "Recipe.most_steps=4"]
    overrides += ["pretrain/Adagrad.learning_rate=0.01"]
    train(shop_data, tmp_path, resolve_recipe(["tiger_paper.gin", TINY_GIN], overrides))
    lines = read_metrics(tmp_path)
    losses = [line["loss"] for line in lines if line["phase"] == "tokenizer"]
    assert losses[-1] < losses[0]
    epochs = [line for line in lines if line["phase"] == "recommender"]
    assert [round(line["examples"] / 64) for line in epochs] == [3, 3]
    assert not any("valid_ndcg@10" in line for line in lines)


@pytest.mark.parametrize(
    ("gin_files", "tokenizer_losses", "recommender_losses", "heads"),
    CASES,
    ids=[" ".join(Path(name).stem for name in case[0]) for case in CASES],
)
def test_method_trains_with_expected_losses_and_heads(
    shop_data, stage_cache, tmp_path, gin_files, tokenizer_losses, recommender_losses, heads
):
    needs_longer_ids = "letter" in gin_files[0] or "_ids" in gin_files[-1]
    overrides = ["EPOCHS=3", *(["RqVaeConfig.levels=3"] if needs_longer_ids else [])]
    recipe = resolve_recipe([*gin_files, TINY_GIN], overrides)
    train(shop_data, tmp_path, recipe, cache_directory=stage_cache)

    lines = read_metrics(tmp_path)
    for phase, expected in (("tokenizer", tokenizer_losses), ("recommender", recommender_losses)):
        metric_names = {name for line in lines if line["phase"] == phase for name in line}
        assert metric_names & AUXILIARY_LOSSES == expected
    losses = [line["next_item"] for line in lines if line["phase"] == "recommender"]
    assert losses[-1] < losses[0]
    parameter_names = load_arrays(tmp_path / "recommender.safetensors")
    assert {name.partition(".")[0] for name in parameter_names} == {"backbone", *heads}
    ids = read_semantic_ids(tmp_path)
    assert len(np.unique(ids, axis=0)) == len(ids)
    best_score = max(line.get("valid_ndcg@10", 0) for line in lines)
    # With seen items ranked, this reuses the search that validation compiled.
    held_out = HeldOutSet.from_dataset(create_small_shop(), "valid")
    rankings = held_out.rank_items(Recommender(tmp_path).searcher, recipe.beam, exclude_seen=False)
    assert held_out.score_rankings(rankings)["ndcg@10"] == pytest.approx(best_score)


def test_sasrec_outperforms_popularity(run_command, sasrec_run):
    results = json.loads(run_command("evaluate", "--run", sasrec_run, "--json"))
    assert results["recall@10"] > 2 * results["popularity"]["recall@10"]


def test_sasrec_ranks_all_unseen_items(run_command, sasrec_run):
    output = run_command(
        "recommend", "--run", sasrec_run, "--history=P001", "--k=900", "--exclude_seen", "--json"
    )
    assert len(set(json.loads(output)["items"])) == 899


def test_sasrec_run_stores_no_tokenizer_or_vectors(sasrec_run):
    assert not (sasrec_run / "tokenizer.safetensors").exists()
    assert "vectors" not in load_arrays(sasrec_run / "vectors.safetensors")


def test_semantic_ids_rejects_sasrec_run(sasrec_run):
    with pytest.raises(SodaError, match="no tokenizer"):
        semantic_ids(sasrec_run)


def test_convert_rejects_sasrec_run(run_failing_command, sasrec_run, tmp_path):
    flags = "--source", sasrec_run, "--out", tmp_path / "t5x"
    assert "SASRec" in run_failing_command("convert", *flags)


@pytest.mark.parametrize("uses_sasrec", [True, False], ids=["sasrec", "cooccurrence"])
def test_interaction_vectors_are_independent_of_held_out_targets(
    tiny_recipe, tmp_path, monkeypatch, uses_sasrec
):
    monkeypatch.setattr(vector_stage, "_MIN_SASREC_EVENTS_PER_ITEM", 3 if uses_sasrec else 4)
    dataset, recipe = create_small_shop(), dataclasses.replace(tiny_recipe, epochs=1)
    dataset = dataclasses.replace(dataset, vectors=None, texts=[""] * len(dataset.texts))
    events, test_indices = dataset.events.copy(), np.cumsum(dataset.lengths) - 1
    events[[*test_indices, *(test_indices - 1)]] = 0
    reference_run = train_on_dataset(dataset, tmp_path / "reference", recipe)
    run = train_on_dataset(dataclasses.replace(dataset, events=events), tmp_path, recipe)
    actual, expected = (path / "vectors.safetensors" for path in (run, reference_run))
    assert actual.read_bytes() == expected.read_bytes()
    assert any(run.glob("shared/sasrec-*")) == uses_sasrec


@pytest.mark.slow
def test_soda_trains_on_imported_ids_without_changing_them(tiny_recipe, tmp_path):
    dataset = create_small_shop()
    codes = np.random.default_rng(0).integers(20, size=(len(dataset.item_ids), 2))
    codes[:25] = 7
    run = train_on_dataset(dataclasses.replace(dataset, codes=codes), tmp_path, tiny_recipe)
    ids, lines = read_semantic_ids(run), read_metrics(run)
    np.testing.assert_array_equal(ids[:, :2], codes)
    assert len(np.unique(ids, axis=0)) == len(ids)
    assert {line["phase"] for line in lines} == {"recommender"}
    assert "soda" in lines[0]
