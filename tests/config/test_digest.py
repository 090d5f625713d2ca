import dataclasses
import os
import subprocess
import sys
import types

import pytest
from builders import FIXTURES

from soda_jax import Recipe, load_recipe
from soda_jax.config.digest import compute_digest
from soda_jax.objectives.soda import Soda

HELPERS = """
import functools
import jax

@jax.jit
def scale(x, factor=2):
    return factor * x

shift = functools.partial(scale, factor=5)
"""
LOSSES = """
import numpy as np
import digest_helpers
from soda_jax.objectives.forward import Loss, masked_mean

EXPONENT = 3
TABLE = np.array([1.0, 4.0])
UNRELATED = 9

class Base(Loss):
    def get_offset(self):
        return 7

class DigestedLoss(Base):
    def __call__(self, forward):
        values = [digest_helpers.shift(x) ** EXPONENT for x in TABLE if x not in {"a", "b"}]
        return masked_mean(values[0] + self.get_offset(), forward.real)
"""


def compute_loss_digest(monkeypatch, old="", new=""):
    """Define the modules without files, as a notebook does."""
    assert old in HELPERS + LOSSES
    for name, source in (("digest_helpers", HELPERS), ("digest_losses", LOSSES)):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source.replace(old, new), vars(module))
    return compute_digest(module.DigestedLoss())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("values[0] +", "values[0] -"),
        ("EXPONENT = 3", "EXPONENT = 4"),
        ("1.0, 4.0", "1.0, 5.0"),
        ("return 7", "return 8.5"),
        ("factor * x", "factor + x"),
        ("factor=5", "factor=6"),
        ("forward.real", "forward.distinct_mask"),
    ],
)
def test_compute_digest_changes_with_code_that_the_loss_reaches(old, new, monkeypatch):
    assert compute_loss_digest(monkeypatch, old, new) != compute_loss_digest(monkeypatch)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNRELATED = 9", "UNRELATED = 10"),
        ("        values =", "        # Comment.\n        values ="),
    ],
)
def test_compute_digest_ignores_comments_and_unrelated_code(old, new, monkeypatch):
    assert compute_loss_digest(monkeypatch, old, new) == compute_loss_digest(monkeypatch)


def test_compute_digest_is_equal_in_another_process(tmp_path, monkeypatch):
    (tmp_path / "digest_helpers.py").write_text(HELPERS)
    (tmp_path / "digest_losses.py").write_text(LOSSES)
    script = (
        "import digest_losses; from soda_jax.config.digest import compute_digest; "
        "print(compute_digest(digest_losses.DigestedLoss()))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    digest = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert digest.decode().strip() == compute_loss_digest(monkeypatch)


def test_compute_digest_changes_with_a_default():
    def create_config(default):
        cls = dataclasses.make_dataclass("Config", [("rate", float, default)])
        cls.__module__ = (
            "soda_jax.config"  # Built-in code is not hashed, so only the value differs.
        )
        return cls()

    assert compute_digest(create_config(0.1)) == compute_digest(create_config(0.1))
    assert compute_digest(create_config(0.1)) != compute_digest(create_config(0.2))


def test_compute_digest_ignores_mesh_and_numeric_type():
    assert compute_digest(Recipe(mesh={"fsdp": -1})) == compute_digest(Recipe())
    assert compute_digest(Soda(beta=3)) == compute_digest(Soda(beta=3.0))


def test_compute_digest_of_a_released_recipe_is_unchanged():
    recipe = load_recipe(str(FIXTURES / "format_6/default/config.gin"))
    assert compute_digest(recipe) == "50a01a566a96eee5"


@pytest.mark.parametrize(
    "name", ["Recipe.total_steps", "VectorConfig.raw", "Pretraining.fit_on_one_batch"]
)
def test_compute_digest_changes_with_a_setting_that_it_omits_by_default(name):
    recipe = load_recipe("default.gin", **{name: 5 if name.endswith("steps") else True})
    assert compute_digest(recipe) != compute_digest(load_recipe("default.gin"))
