"""Fixtures shared by all tests."""

import os
import tempfile

import jax
import pytest
from builders import SODA_GIN, TINY_GIN, create_small_shop, get_exit_status, load_tiny_default

import soda_jax
from soda_jax.cli.startup import initialize_jax

FAST_COMPILE_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
)


def pytest_configure(config):
    """Share one compilation cache and disable XLA optimization: compiling dominates test time."""
    if hasattr(config, "workerinput"):
        return
    cache_directory = tempfile.TemporaryDirectory()
    config.add_cleanup(cache_directory.cleanup)
    os.environ["SODA_JAX_CACHE"] = cache_directory.name
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads spin while another worker has the core.
    xla_flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{xla_flags} {FAST_COMPILE_FLAGS}"
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"


@pytest.fixture(scope="module", autouse=True)
def clear_jax_caches():
    """Free executables: one uses hundreds of memory mappings, and Linux allows 65,530."""
    initialize_jax()
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def shop_data(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("shop") / "data"
    create_small_shop().save(data_directory)
    return data_directory


@pytest.fixture(scope="session")
def tiny_recipe():
    return soda_jax.load_recipe(SODA_GIN, TINY_GIN)


@pytest.fixture(scope="session")
def trained_run(shop_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    gin_flags = f"--gin_file={SODA_GIN}", f"--gin_file={TINY_GIN}"
    assert get_exit_status("train", "--data", shop_data, "--out", run, *gin_flags) == 0
    return run


@pytest.fixture(scope="session")
def default_run(shop_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("default") / "run"
    soda_jax.train(shop_data, run, load_tiny_default(), refit=False)
    return run


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command, asserts success and returns its standard output."""

    def assert_success(*arguments):
        capsys.readouterr()
        status = get_exit_status(*arguments)
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return assert_success


@pytest.fixture
def run_failing_command(capsys):
    """Return a function that asserts status 1 and no output but one error line, and returns it."""

    def assert_failure(*arguments):
        capsys.readouterr()
        assert get_exit_status(*arguments) == 1
        output = capsys.readouterr()
        assert output.out == ""
        assert len(output.err.splitlines()) == 1
        return output.err

    return assert_failure
