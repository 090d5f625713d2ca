"""Tests of the benchmark that compares SODA's readings with TIGER."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import TINY_GIN
from harness.tasks import create_recipes
from scipy import stats
from study.readings import Reading, format_readings, list_readings

from soda_jax.config.digest import compute_digest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "soda_readings.py"


def parse_rows(table):
    rows = [line[2:-2].split(" | ") for line in table.splitlines()[2:]]
    return {name: cells for name, *cells in rows}


def test_list_readings_pairs_distinct_recipes_at_equal_length():
    readings = list_readings(20, 5)
    recipes = {name: create_recipes(*reading[:2], 1)[0] for name, reading in readings.items()}
    assert len(set(map(compute_digest, recipes.values()))) == len(readings)
    for name, reading in readings.items():
        recipe, baseline = recipes[name], recipes[reading.baseline or name]
        assert recipe.generator.one_pass
        assert (recipe.epochs, recipe.seed) == (baseline.epochs, baseline.seed)
        assert not (baseline.alternates or baseline.needs & {"soft_assignments"})


def test_format_readings_pairs_common_seeds_and_counts_unfinished_rows():
    rng = np.random.default_rng(0)
    base, better = (1.0 * (rng.random((3, 400)) < rate) for rate in (0.2, 0.28))
    readings = {"base": Reading((), {})} | dict.fromkeys("ab", Reading((), {}, "base"))
    recalls = {"base": {0: base[0], 2: base[2]}, "a": dict(enumerate(better)), "b": {1: base[1]}}
    rows = parse_rows(format_readings(readings, recalls))

    values, base = better[[0, 2]], base[[0, 2]]
    result = stats.ttest_rel(values.mean(axis=0), base.mean(axis=0))
    low, high = result.confidence_interval()
    seed_count, recall, difference, p, by_seed = rows["a"]
    assert (seed_count, recall[:6]) == ("2", f"{values.mean():.4f}")
    actual = [float(number) for number in (*difference.split(" ± "), *by_seed.split(", "))]
    expected = [(high + low) / 2, (high - low) / 2, *(values - base).mean(axis=1)]
    assert actual == pytest.approx(expected, abs=6e-5)
    assert p == f"{2 * result.pvalue:.2g}"
    assert rows["b"] == ["0", "", "", "", ""]


@pytest.mark.slow
def test_script_trains_every_row_and_prints_finished_seeds(
    shop_data, tmp_path, monkeypatch, capsys
):
    page, add_on, output_directory = tmp_path / "page.md", tmp_path / "add_on.gin", tmp_path / "out"
    page.write_text("<!-- begin soda-readings --><!-- end soda-readings -->")
    add_on.write_text("TOKENIZER_EPOCHS = 21")

    def run_script(*options):
        gin_flags = f"--gin_file={TINY_GIN}", f"--gin_file={add_on}"
        arguments = SCRIPT, shop_data, output_directory, "--epochs=3", *gin_flags, *options
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    with pytest.raises(SystemExit, match="no finished run"):
        run_script("--finished_only")
    table = run_script("--seeds=1", "--page", page)
    assert table in page.read_text()
    assert [cells[0] for cells in parse_rows(table).values()] == ["1"] * 10
    # One tokenizer with the IDs of earlier checkpoints, and one for all other rows.
    assert len(list(output_directory.glob("shared/tokenizer-*.safetensors"))) == 2
    assert run_script("--seeds=2", "--finished_only") == table
