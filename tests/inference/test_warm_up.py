"""Tests that a warmed-up recommender compiles nothing for any request."""

import itertools
import shutil

import builders
import pytest

from soda_jax import Options, Recommender, add_items

DATASET = builders.create_small_shop()
RESTRICTIONS = (
    {},
    {"allow": DATASET.item_ids[:3]},
    {"filter": [f"category!={DATASET.categories[0]}"], "block": DATASET.item_ids[:600]},
    {"filter": ["category=none"]},
    {"explain": True},
)


@pytest.mark.slow
@pytest.mark.parametrize("run_fixture", ["default_run", "trained_run"])
def test_no_request_compiles_after_warm_up_even_with_new_withdrawals(
    run_fixture, request, tmp_path
):
    run = shutil.copytree(request.getfixturevalue(run_fixture), tmp_path / "run")
    add_items(run, {"id": ["new", "newer"]}, DATASET.vectors[:2])
    original = Recommender(run)
    original.warm_up()
    add_items(run, withdraw=["P004", "newer"])
    batches = [["P001"]], [["new", "P002"], []] * 9, [DATASET.item_ids[:800] * 6]
    with builders.record_compilations() as names:
        reloaded = Recommender(run)
        reloaded.warm_up()
        for recommender in (reloaded, original.refresh_withdrawals()):
            for histories, k, temperature, fields in itertools.product(
                batches, (10, 100), (0, 1), RESTRICTIONS
            ):
                options = Options(k, True, temperature, **fields)
                results = recommender.stream((("", history) for history in histories), options)
                for history, result in zip(histories, results, strict=True):
                    assert {"P004", "newer", *history}.isdisjoint(result.items)
    assert names == []
