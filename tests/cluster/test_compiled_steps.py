"""Tests of the compiled steps' memory, communication and portability, and of device setup."""

import dataclasses
import json
import logging
import os
import sys

import jax
import pytest
from compiled_steps import trace_step
from processes import GIN_FILES, start_process, wait_for_exit

from soda_jax import load_recipe
from soda_jax.runtime import cluster
from soda_jax.runtime.compilation import create_jitted
from soda_jax.runtime.mesh import Mesh

ITEM_COUNT, VECTOR_DIM = 2**22, 64
STEP_COSTS_SCRIPT = f"""
import json, sys
from compiled_steps import measure_costs, trace_step
from soda_jax import load_recipe
from soda_jax.runtime.mesh import Mesh

recipe = load_recipe(*sys.argv[1:])
meshes = {{"tokenizer": dict(data=4), "recommender": dict(fsdp=2, tensor=2)}}
print(json.dumps([
    measure_costs(trace_step(recipe, name, {ITEM_COUNT}, {VECTOR_DIM}, 8, Mesh.create(axes)))
    for name, axes in meshes.items()
]))
"""
MUON_COSTS_SCRIPT = """
import json, numpy as np
from compiled_steps import measure_costs
from soda_jax.optimizers.muon import Muon
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh

muon = Muon(precision="float32").create_transformation(0, 1)
shapes = {"query": (64, 96), "out": (96, 64)}
kernels = {f"{n}.{name}.kernel": np.ones(shapes[name], "f") for n in range(7) for name in shapes}

def compute_updates(kernels, batch):
    return muon.update(kernels, muon.init(kernels), kernels)[0]

def measure_traffic_ratio(axes):
    mesh = Mesh.create(axes)
    traced = jit_with_sharding(compute_updates, mesh).trace(mesh.shard_arrays(kernels), np.ones(4))
    return measure_costs(traced).collective_bytes / sum(x.nbytes for x in kernels.values())

meshes = dict(data=4), dict(data=2, fsdp=2), dict(fsdp=2, tensor=2)
print(json.dumps([measure_traffic_ratio(axes) for axes in meshes]))
"""
# The global batch of 256 devices with 8 rows of 20 targets each, and four levels of 256 codes.
NEGATIVE_COSTS_SCRIPT = """
import jax, numpy as np
from compiled_steps import measure_costs
from soda_jax.kernels.distributions import compute_leave_one_out_mean
from soda_jax.runtime.compilation import jit_with_sharding
from soda_jax.runtime.mesh import Mesh

def compute_gradient(scale, batch):
    log_p, users = batch
    def compute_loss(scale):
        return (compute_leave_one_out_mean(log_p * scale, users, users.ravel() > 0)[0] ** 2).sum()
    return jax.grad(compute_loss)(scale)

batch = jax.ShapeDtypeStruct((40960, 1024), "float32"), jax.ShapeDtypeStruct((2048, 20), "uint32")
traced = jit_with_sharding(compute_gradient, Mesh.create()).trace(np.float32(1), batch)
print(measure_costs(traced).collective_bytes)
"""


def run_on_four_devices(script, *arguments):
    python_path = os.pathsep.join(sys.path)
    with start_process(
        *arguments, script=script, device_count=4, PYTHONPATH=python_path
    ) as process:
        stdout, stderr = wait_for_exit(process)
    return json.loads(stdout), stderr


def test_muon_transfers_about_one_copy_of_kernels():
    traffic_ratios, stderr = run_on_four_devices(MUON_COSTS_SCRIPT)
    assert all(0 < ratio < 1.25 for ratio in traffic_ratios), traffic_ratios
    assert "SPMD" not in stderr


def test_soda_negative_transfers_under_5_mb():
    assert 0 < run_on_four_devices(NEGATIVE_COSTS_SCRIPT)[0] < 5e6


def test_steps_neither_replicate_nor_gather_item_tables():
    costs, _ = run_on_four_devices(STEP_COSTS_SCRIPT, *GIN_FILES)
    vector_bytes, latent_bytes = 4 * ITEM_COUNT * VECTOR_DIM, 4 * ITEM_COUNT * 8
    for argument_bytes, temporary_bytes, collective_bytes in costs:
        assert vector_bytes / 4 < argument_bytes < 0.4 * vector_bytes
        assert temporary_bytes < latent_bytes / 4
        assert 0 < collective_bytes < latent_bytes / 4


@pytest.mark.parametrize("model_name", ["tokenizer", "recommender"])
def test_step_lowers_for_tpu(monkeypatch, model_name):
    mesh = Mesh.create({"data": 1})
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr("compiled_steps.jit_with_sharding", create_jitted)
    precisions = {f"{name}.precision": "bfloat16" for name in ("T5Config", "RqVaeConfig")}
    recipe = load_recipe("soda_etegrec.gin", "one_pass.gin", **precisions)
    recipe = dataclasses.replace(recipe, microbatches=2)
    traced = trace_step(recipe, model_name, 1000, VECTOR_DIM, 8, mesh)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "bf16" in text
    assert "lapack" not in text
    assert "callback" not in text


def test_report_idle_accelerator_warns_about_unusable_gpu(monkeypatch, caplog):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(cluster, "has_gpu", lambda: True)
    monkeypatch.setattr(cluster, "_is_cpu_selected", lambda: False)
    with caplog.at_level(logging.WARNING):
        cluster.report_idle_accelerator.__wrapped__()
    assert "NVIDIA GPU that JAX cannot use" in caplog.text


def test_command_rejects_coordinator_without_process_id(run_failing_command, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.1:1")
    assert "JAX_PROCESS_ID" in run_failing_command("evaluate", "--run", tmp_path)
