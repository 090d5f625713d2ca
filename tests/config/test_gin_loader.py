import dataclasses
import json
import subprocess
import sys

import gin
import pytest

from soda_jax import Recipe, SodaError, load_recipe
from soda_jax.config.fields import get_setting_fields, is_config, iterate_config_fields
from soda_jax.config.gin_files import SHIPPED_DIRECTORY
from soda_jax.config.gin_loader import resolve_recipe
from soda_jax.config.gin_writer import format_recipe
from soda_jax.objectives.forward import Loss
from soda_jax.optimizers.adafactor import Adafactor


def get_gin_files(name):
    is_method = "\ninclude" in (SHIPPED_DIRECTORY / name).read_text() and not name.startswith("t5_")
    # Alternation contradicts id_checkpoints.gin.
    method = "tiger.gin" if name == "id_checkpoints.gin" else "soda_tiger.gin"
    return [name] if is_method else [method, name]


SHIPPED_NAMES = sorted(
    str(path.relative_to(SHIPPED_DIRECTORY))
    for path in SHIPPED_DIRECTORY.rglob("*.gin")
    if not {"base.gin", "parts"} & set(path.parts[-2:])
)
EVALUATE_WITH_GIN = """
import json, sys
import gin
from soda_jax.config.gin_bindings import Setup
from soda_jax.config.gin_files import SHIPPED_DIRECTORY
from soda_jax.config.registry import list_classes

for cls in (Setup, *list_classes()):
    gin.external_configurable(cls)
gin.add_config_file_search_path(str(SHIPPED_DIRECTORY))
for files in json.loads(sys.argv[1]):
    gin.clear_config()
    gin.parse_config_files_and_bindings(files, [], finalize_config=False)
    setup = gin.get_configurable("Setup")()
    print(json.dumps([setup.recipe.get_settings(), setup.mesh]))
"""


def test_load_recipe_evaluates_shipped_files_as_gin_does():
    file_lists = [get_gin_files(name) for name in SHIPPED_NAMES]
    command = [sys.executable, "-c", EVALUATE_WITH_GIN, json.dumps(file_lists)]
    expected = list(map(json.loads, subprocess.check_output(command).splitlines()))
    recipes = [load_recipe(*files) for files in file_lists]
    assert [[recipe.get_settings(), recipe.mesh] for recipe in recipes] == expected


def test_tiger_gin_has_the_published_size_and_a_frozen_tokenizer():
    recipe = load_recipe("tiger.gin")
    (stage,), t5 = recipe.stages, recipe.generator.t5
    assert stage.tokenizer is None
    assert [term.name for term in stage.recommender.losses] == ["next_item"]
    assert (t5.encoder_layers, t5.decoder_layers, t5.heads, t5.head_dim) == (4, 4, 6, 64)
    assert (t5.width, t5.mlp_dim, recipe.generator.one_pass) == (128, 1024, False)


def test_recipe_defaults_equal_tiger_gin():
    assert Recipe() == load_recipe("tiger.gin")


@pytest.mark.parametrize("name", ["soda_tiger.gin", "letter.gin", "etegrec.gin", "rescored_t5.gin"])
def test_loss_defaults_equal_their_method_file(name):
    terms = [term for _, term in iterate_config_fields(load_recipe(name)) if isinstance(term, Loss)]
    for term in terms:
        assert not term.weight or term.replace(start=0.0) == type(term)()


def test_soda_t_without_alternation_and_loss_equals_tiger():
    ablations = "ablations/no_alternation.gin", "ablations/no_loss.gin"
    assert load_recipe("soda_tiger.gin", *ablations) == load_recipe("tiger.gin")


def test_layout_file_keeps_an_optimizer_chosen_before_it():
    (stage,) = load_recipe("tiger.gin", "t5x_recipe.gin", "one_pass.gin").stages
    assert isinstance(stage.recommender.optimizer, Adafactor)


def test_load_recipe_passes_every_macro_to_its_setting():
    macros = {"SEED": 3, "EPOCHS": 7, "TOKENIZER_EPOCHS": 9, "BATCH_SIZE": 11, "MESH": {"data": 1}}
    soda_macros = {"SODA_WEIGHT": 0.5, "SODA_TAU": 1e-5, "SODA_BETA": 100}
    recipe = load_recipe("soda_tiger.gin", "one_pass.gin", **macros, **soda_macros)
    soda = recipe.stages[0].recommender.losses[1]
    values = recipe.seed, recipe.epochs, recipe.pretraining.epochs, recipe.batch_size, recipe.mesh
    assert values == tuple(macros.values())
    assert (soda.weight, soda.tau, soda.beta) == tuple(soda_macros.values())
    assert sum(epochs for _, epochs in recipe.get_stage_epochs()) == 7


def test_load_recipe_keeps_the_mesh_of_an_add_on():
    assert load_recipe("tiger.gin", "t5_large.gin").mesh == {"fsdp": -1}


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_shipped_file_changes_the_recipe(name):
    is_base = name == "soda_tiger.gin"
    assert (load_recipe(*get_gin_files(name)) == load_recipe("soda_tiger.gin")) == is_base


@pytest.mark.parametrize("name", SHIPPED_NAMES)
def test_format_recipe_round_trips(name, tmp_path, caplog):
    loaded, path = load_recipe(*get_gin_files(name)), tmp_path / "config.gin"
    for recipe in (loaded, dataclasses.replace(loaded, beam=41)):
        path.write_text(format_recipe(recipe))
        reloaded = load_recipe(str(path))
        assert (reloaded, reloaded.mesh) == (recipe, recipe.mesh)
    assert caplog.records == []


def test_format_recipe_binds_every_default():
    recipe = load_recipe("soda_letter.gin")
    text = format_recipe(recipe)
    for _, config in iterate_config_fields(recipe):
        for field in get_setting_fields(config) if is_config(config) else ():
            assert f"{type(config).__name__}.{field.name} = " in text


def test_saved_config_accepts_macro_overrides(tmp_path):
    (tmp_path / "config.gin").write_text(format_recipe(load_recipe("soda_tiger.gin")))
    assert load_recipe(str(tmp_path / "config.gin"), EPOCHS=3) == load_recipe(
        "soda_tiger.gin", EPOCHS=3
    )


@pytest.mark.parametrize(
    ("files", "override", "message"),
    [
        (["soda_tiger.gin"], "SODA_TUA=1", "Did you mean SODA_TAU?"),
        (["tiger.gin"], "epochs=1", "Did you mean EPOCHS?"),
        (["tiger.gin"], "T5Config.haeds=1", "Did you mean T5Config.heads?"),
        (["tiger.gin"], "T5Konfig.heads=1", "Did you mean T5Config?"),
        (["tiger.gin"], "main/Phase.optimizer=@Adafactr()", "Did you mean Adafactor?"),
        (["tiger.gin"], "mian/Muon.learning_rate=1", "Did you mean main/Muon.learning_rate?"),
        (["tiger.gin"], "main/AdamW.learning_rate=1", "trains with Muon"),
        (["tiger.gin", "one_pass.gin"], "main/Muon.learning_rate=1", "trains with AdamW"),
        (["tiger.gin"], "pretrain/Phase.optimizer=@Muon()", "train it with AdamW"),
        (["tiger.gin"], "AdamW.learning_rate=1", "no effect"),
        (["tiger.gin"], "SODA_TAU=1", "no effect"),
        (["tiger.gin"], "Soda.tau=1", "no effect"),
        (["tiger.gin"], "EPOCHS=ten", "positive integer"),
        (["tiger.gin"], "EPOCHS=(", "cannot be read"),
        (["tiger.gin"], "EPOCHS=%MISSING", "MISSING has no value"),
        (["tiger.gin"], "Recipe.dropout=-0.1", "number from 0"),
        (["tiger.gin"], "Recipe.mesh={'data': 1}", "not a setting"),
        (["tiger.gin"], "Recipe.tokenizer=@T5Config()", "set it to a TokenizerConfig"),
        (["tiger.gin"], "Recipe.tokenizer=@absent.Fsq()", "`import` absent"),
        (["tiger.gin"], "GeneratorConfig.one_pass=false", "bool"),
        (["soda_tiger.gin"], "SODA_TAU=0", "above 0"),
        (["tiger.gin"], "Recipe.ids=hashed", "choose from auto"),
        (["sasrec.gin"], "Recipe.ids=lsh", "SasRecConfig has no"),
        (["sasrec.gin"], "T5Config.heads=1", "no effect"),
        (["tiger.gin", "ablations/no_negative.gin"], "SEED=1", "no_negative.gin has no effect"),
        (["tiger.gin", "ablations/tokenizer_loss.gin"], "SEED=1", "no effect"),
        (["sasrec.gin"], "main/Phase.losses=(@NextItem(), @Soda())", "SasRecConfig has no"),
        (["soda_tigre.gin"], "SEED=1", "Did you mean soda_tiger.gin?"),
        (["one_pass.gin"], "SEED=1", "method first"),
        (["one_pass.gin", "tiger.gin"], "SEED=1", "method first"),
        (["default.gin"], "ItemSoftmax.weight=0", "No loss trains the item head"),
        (["default.gin"], "ItemSoftmax.start=1", "No loss trains the item head"),
        (["tiger.gin"], "NextItem.weight=0", "No loss trains the recommender"),
        (["default.gin"], "Reconstruction.commitment=1", "TOKENIZER_EPOCHS is 0"),
        (["default.gin"], "pretrain/AdamW.learning_rate=1", "TOKENIZER_EPOCHS is 0"),
        (["default.gin"], "SODA_TAU=0.5", "Soda has a weight of 0"),
        (["sasrec.gin"], "RqVaeConfig.levels=2", "has no tokenizer"),
        (["tiger.gin", "ablations/lsh_ids.gin"], "TOKENIZER_EPOCHS=3", "not trained"),
    ],
)
def test_resolve_recipe_rejects_invalid_or_ineffective_setting(files, override, message):
    with pytest.raises(SodaError) as error:
        resolve_recipe(files, [override])
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_resolve_recipe_accepts_a_setting_that_a_later_phase_reads():
    recipe = resolve_recipe(["soda_tiger.gin", "kmeans.gin"], ["Reconstruction.commitment=1"])
    assert recipe.stages[0].tokenizer.losses[0].commitment == 1


def test_load_recipe_rejects_a_file_whose_settings_are_all_inactive(tmp_path):
    (tmp_path / "mine.gin").write_text("include 'default.gin'\nReconstruction.commitment = 1\n")
    with pytest.raises(SodaError, match=r"Reconstruction\.commitment has no effect"):
        load_recipe(str(tmp_path / "mine.gin"))


def test_load_recipe_warns_of_a_file_that_is_partly_inactive(tmp_path, caplog):
    (tmp_path / "mine.gin").write_text("EPOCHS = 2\nReconstruction.commitment = 1\n")
    assert load_recipe("default.gin", str(tmp_path / "mine.gin")).epochs == 2
    assert "Reconstruction.commitment has no effect" in caplog.text


def test_user_file_does_not_shadow_a_shipped_include(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.gin").write_text("not gin at all")
    (tmp_path / "tiger.gin").write_text("include 'tiger.gin'\nEPOCHS = 2\n")
    assert load_recipe("tiger.gin").epochs == 2


def test_load_recipe_checks_the_names_in_a_user_file(tmp_path):
    (tmp_path / "mine.gin").write_text("EPOHCS = 2\n")
    with pytest.raises(SodaError, match="Did you mean EPOCHS"):
        load_recipe("tiger.gin", str(tmp_path / "mine.gin"))


@gin.configurable
def scale_host_value(value=1, factor=1):
    return value * factor


@pytest.fixture
def host_bindings():
    gin.parse_config(["EPOCHS = 123", "scale_host_value.value = %EPOCHS"])
    yield
    gin.clear_config()


def test_load_recipe_neither_reads_nor_changes_host_bindings(host_bindings):
    before = gin.config_str()
    assert load_recipe("tiger.gin").epochs == 50
    assert (gin.config_str(), scale_host_value()) == (before, 123)


def test_resolve_recipe_calls_a_user_function_registered_with_gin():
    overrides = "EPOCHS=@scale_host_value()", "scale_host_value.factor=7"
    assert resolve_recipe(["tiger.gin"], overrides).epochs == 7
