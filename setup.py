"""Ships `gin_configs` inside the package. All metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["soda_jax*"]), "soda_jax.gin_configs"],
    package_dir={"soda_jax.gin_configs": "gin_configs"},
    package_data={
        "soda_jax": ["py.typed"],
        "soda_jax.gin_configs": ["**/*.gin", "grids/*.txt"],
        "soda_jax.report": ["*.html", "*.css"],
    },
)
