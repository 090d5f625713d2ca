"""Fixtures of the multi-process tests."""

import pytest
from builders import get_exit_status
from processes import build_train_arguments


@pytest.fixture(scope="session")
def reference_run(shop_data, tmp_path_factory):
    """Train on one device, without interruption."""
    run = tmp_path_factory.mktemp("reference") / "run"
    assert get_exit_status(*build_train_arguments(shop_data, run)) == 0
    return run
