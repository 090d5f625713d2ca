"""The manual's examples, links and reference tables."""

import json
import re
from pathlib import Path

import builders
import pandas as pd
import pytest
from builders import TINY_GIN

import soda_jax
from soda_jax.cli.interface import COMMANDS, FLAGS
from soda_jax.config.gin_files import SHIPPED_DIRECTORY, list_shipped_macros

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
REFERENCE_NAMES = {
    "commands": COMMANDS,
    "flags": [f"--{flag}" for flag in FLAGS],
    "gin_files": [
        path.relative_to(SHIPPED_DIRECTORY).as_posix() for path in SHIPPED_DIRECTORY.rglob("*.gin")
    ],
    "macros": list_shipped_macros(),
    "exports": soda_jax.__all__,
}


def read_examples(page, language, heading=None):
    text = (DOCS / page).read_text()
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
    assert blocks, (page, language, heading)
    return "".join(blocks)


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_input_tables():
    shop = builders.create_small_shop()
    users, items = shop.log.flatten_events()
    rows = [f"{user},{shop.item_ids[item]}" for user, item in zip(users, items, strict=True)]
    Path("log.csv").write_text("\n".join(["user,item", *rows]))
    # All titles are equal, so that no text encoder is needed.
    Path("items.csv").write_text(
        "\n".join(["id,title", *(f"{item},Thing" for item in shop.item_ids)])
    )


@pytest.fixture
def train_with_add_on(run_command, shop_data, tmp_path, monkeypatch):
    """Return a function that trains `run` with the gin example under a heading of extending.md."""
    monkeypatch.syspath_prepend(tmp_path)

    def train_run(heading, *gin_files, options=(), tiny_gin=TINY_GIN):
        Path("mine.gin").write_text(read_examples("extending.md", "gin", heading))
        flags = [f"--gin_file={name}" for name in (*gin_files, tiny_gin, "mine.gin")]
        run_command("train", "--data", shop_data, "--out", "run", *flags, *options)

    return train_run


def test_prepare_example_saves_dataset(write_input_tables):
    frames = {"log_frame": pd.read_csv("log.csv"), "item_frame": pd.read_csv("items.csv")}
    exec(read_examples("data.md", "python"), {"soda_jax": soda_jax, **frames})
    assert json.loads(Path("data/mine/data.json").read_text())["interactions"] > 0


def test_python_examples_train_and_recommend(write_input_tables, capsys, monkeypatch):
    recipe = soda_jax.load_recipe("sasrec.gin", EPOCHS=1)  # It compiles soonest.
    monkeypatch.setattr("soda_jax.workflows.fit.load_recipe", lambda: recipe)
    monkeypatch.setattr(soda_jax, "load_recipe", lambda *_, **__: recipe)
    exec(read_examples("training.md", "python") + read_examples("recommending.md", "python"), {})
    titles, recall = capsys.readouterr().out.splitlines()
    assert titles == str(["Thing"] * 5)
    assert 0 < float(recall) < 1


def test_custom_loss_example_trains_with_gin_register(train_with_add_on):
    source = read_examples("extending.md", "python", "A loss")
    decorated_source = source.replace("\nclass ", "\n@gin.register\nclass ")
    assert decorated_source != source
    Path("my_losses.py").write_text(f"import gin\n{decorated_source}")
    train_with_add_on("A loss", "tiger.gin", "one_pass.gin")
    first, *_, last = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()[10:])
    assert last["loss"] == pytest.approx(last["next_item"] + 0.1 * last["latent_distance"])
    assert last["latent_distance"] < first["latent_distance"] / 2


def test_custom_scorer_example_gets_fitted_weight(train_with_add_on):
    Path("my_scorers.py").write_text(read_examples("extending.md", "python", "A scorer"))
    train_with_add_on(
        "A scorer", "default.gin", options=["--norefit"], tiny_gin=builders.TINY_DEFAULT_GIN
    )
    scorers = json.loads(Path("run/run.json").read_text())["scorers"]
    assert scorers["SameFirstCode"]["weights"]["latest"]
    assert len(soda_jax.Recommender("run").recommend([["P001"]])[0].items) == 10


def test_links_resolve_to_files_and_headings():
    broken_links = []
    for page in (*DOCS.glob("*.md"), *ROOT.glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            if not path.exists() or (anchor and anchor not in list_anchors(path)):
                broken_links.append(f"{page.name}: {target}#{anchor}")
    assert broken_links == []


@pytest.mark.parametrize("kind", REFERENCE_NAMES)
def test_reference_lists_every_name(kind):
    code_spans = re.findall(r"`([^`]+)`", (DOCS / "reference.md").read_text())
    listed_names = {span.partition("(")[0] for span in code_spans}
    assert set(REFERENCE_NAMES[kind]) - listed_names == set()
