"""The import order of the packages, and the declared dependencies."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE_ORDER = (
    *("errors", "io", "runtime", "kernels", "data", "layers", "embeddings", "tokenization"),
    *("models", "objectives", "optimizers", "retrieval", "config", "runs", "inference"),
    *("evaluation", "training", "workflows", "serving", "report", "cli"),
)
FRONT_ENDS = "serving", "report"


def list_imports():
    """Return (file, imported name) for all imports, lazy and nested ones included."""
    imports = []
    for path in (ROOT / "soda_jax").rglob("*.py"):
        file = path.relative_to(ROOT / "soda_jax")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports += [(file, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                imports += [(file, f"{node.module}.{alias.name}") for alias in node.names]
    return imports


def normalize_distribution(name):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", name)[0]).lower()


def test_packages_import_only_from_earlier_packages():
    edges = {
        (file.with_suffix("").parts[0], name.split(".")[1])
        for file, name in list_imports()
        if name.startswith("soda_jax.") and str(file) not in ("__init__.py", "__main__.py")
    }
    assert {package for edge in edges for package in edge} == set(PACKAGE_ORDER)
    violations = {
        (importer, imported)
        for importer, imported in edges
        if PACKAGE_ORDER.index(imported) > PACKAGE_ORDER.index(importer)
        or (imported in FRONT_ENDS and importer not in (imported, "cli"))
    }
    assert violations == set()


def test_only_readers_import_duckdb():
    importers = {file.parent for file, name in list_imports() if name.split(".")[0] == "duckdb"}
    assert importers == {Path("data/readers")}


def test_every_imported_distribution_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = *project["dependencies"], *extras["optuna"], *extras["sentence-transformers"]
    declared = set(map(normalize_distribution, requirements))
    distributions = importlib.metadata.packages_distributions()
    modules = {name.split(".")[0] for _, name in list_imports()}
    undeclared = {
        module
        for module in modules - {"soda_jax", *sys.stdlib_module_names}
        if declared.isdisjoint(map(normalize_distribution, distributions.get(module, [module])))
    }
    assert undeclared == set()
