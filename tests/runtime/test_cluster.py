"""Tests of cluster detection. `jax.distributed.initialize` is a mock, except on loopback."""

import logging
import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from processes import start_two_hosts, wait_for_exit

from soda_jax import SodaError
from soda_jax.cli import startup
from soda_jax.runtime import accelerators, cluster

SALLOC_SHELL = {"SLURM_NTASKS": "8", "SLURM_STEP_NODELIST": "node1", "SLURM_STEP_NUM_TASKS": "1"}
SRUN_TASK = SALLOC_SHELL | {"SLURM_STEP_NUM_TASKS": "4"}
# Prints whether a compilation reads the cache, for a shared directory and then a private one.
CACHE_SCRIPT = """
import os, sys
import jax
from soda_jax.runtime import cluster

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
jax.default_backend = lambda: "gpu"
for name in ("shared", os.environ["JAX_PROCESS_ID"]):
    jax.config.update("jax_compilation_cache_dir", f"{sys.argv[1]}/{name}")
    if jax.distributed.is_initialized():
        cluster._disable_unshared_compilation_cache()
    cluster.join_cluster()
    events.clear()
    jax.jit(lambda: 1)()
    print("result", "/jax/compilation_cache/compile_requests_use_cache" in events, file=sys.stderr)
"""


@pytest.fixture
def initialize(monkeypatch):
    """Return the mock of `jax.distributed.initialize`, which could query a metadata server."""
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(cluster, "jax", mock.Mock(distributed=jax.distributed))
    cluster.jax.config.jax_platforms = None
    monkeypatch.setattr(cluster, "console", SimpleNamespace())
    monkeypatch.setattr(cluster, "has_tpu", lambda: True)
    with mock.patch.dict(os.environ, clear=True):
        yield initialize


@pytest.mark.parametrize(
    ("vendor", "device", "expected"),
    [("0x1ae0", "0x006f", True), ("0x1ae0", "0xa002", False), ("0x8086", "0x006f", False)],
    ids=["tpu_v6e", "google_display", "other_vendor"],
)
def test_has_tpu_matches_pci_ids(monkeypatch, tmp_path, vendor, device, expected):
    (directory := tmp_path / "0000:00:04.0").mkdir()
    (directory / "vendor").write_text(f"{vendor}\n")
    (directory / "device").write_text(f"{device}\n")
    monkeypatch.setattr(accelerators, "_PCI_DIRECTORY", tmp_path)
    assert accelerators.has_tpu() == expected


@pytest.mark.parametrize(
    ("variables", "platforms", "expected"),
    [
        pytest.param({"SLURM_NTASKS": "8"}, None, False, id="batch_script"),
        pytest.param(SALLOC_SHELL, None, False, id="salloc"),
        pytest.param(SALLOC_SHELL, "tpu,cpu", False, id="salloc_on_tpu"),
        pytest.param(SRUN_TASK, None, True, id="srun"),
        pytest.param({}, None, False, id="tpu_without_libtpu"),
        pytest.param({}, "cpu", False, id="tpu_deselected"),
        pytest.param({}, "tpu,cpu", True, id="tpu"),
        pytest.param({}, "", True, id="tpu_with_automatic_platform"),
    ],
)
def test_join_cluster_initializes_only_in_cluster(initialize, variables, platforms, expected):
    os.environ.update(variables)
    cluster.jax.config.jax_platforms = platforms
    cluster.join_cluster()
    assert initialize.called == expected


@pytest.mark.parametrize(("process_group", "expected_counts"), [(100, [4]), (101, [])])
def test_join_cluster_ignores_step_in_interactive_shell(
    initialize, monkeypatch, process_group, expected_counts
):
    os.environ.update(SRUN_TASK, SLURM_PTY_PORT="1")
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.setattr(os, "getsid", lambda _: 100)
    monkeypatch.setattr(os, "getpgrp", lambda: process_group)
    cluster.join_cluster()
    assert [call.kwargs["num_processes"] for call in initialize.mock_calls] == expected_counts


def test_join_cluster_continues_on_tpu_outside_slice(initialize):
    cluster.jax.config.jax_platforms = "tpu,cpu"
    with pytest.raises(ValueError) as error_info:  # JAX's own error, with its detection disabled.
        jax._src.distributed.State().initialize(cluster_detection_method="deactivate")
    initialize.side_effect = error_info.value
    cluster.join_cluster()
    initialize.assert_called_once()


def test_join_cluster_reports_unreachable_metadata_server(initialize):
    cluster.jax.config.jax_platforms = "tpu,cpu"
    initialize.side_effect = ConnectionError("Name or service not known")
    with pytest.raises(SodaError, match=r"not known.*TPU_SKIP_MDS_QUERY"):
        cluster.join_cluster()


def test_initialize_jax_reports_unusable_accelerator(initialize, monkeypatch):
    error = RuntimeError("Unable to initialize backend 'cuda'")
    monkeypatch.setattr(jax, "devices", mock.Mock(side_effect=error))
    with pytest.raises(SodaError, match=r"backend 'cuda'.*check the driver"):
        startup.initialize_jax(multi_host=True)


def test_join_cluster_uses_gpu_compilation_cache_only_if_shared(tmp_path):
    with start_two_hosts(tmp_path, script=CACHE_SCRIPT) as hosts:
        for host in hosts:
            lines = wait_for_exit(host)[1].splitlines()
            assert [line for line in lines if "result" in line] == ["result True", "result False"]
    assert not any(tmp_path.glob("*/probe-*"))


def test_report_idle_accelerator_logs_warning_without_printing(monkeypatch, caplog, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(cluster, "has_gpu", lambda: True)
    monkeypatch.setattr(cluster, "has_tpu", lambda: False)
    monkeypatch.setattr(cluster, "_is_cpu_selected", lambda: False)
    # Bypass any handler that an earlier command-line test attached to the package logger.
    logger = logging.getLogger(cluster.__name__)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    cluster.report_idle_accelerator.__wrapped__()
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "NVIDIA GPU that JAX cannot use" in record.message
    assert capsys.readouterr() == ("", "")
