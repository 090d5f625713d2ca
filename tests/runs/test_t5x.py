"""Tests of reading and writing T5X checkpoints."""

import gzip
import json
import shutil

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
from builders import FIXTURES, get_shared_file
from flax import serialization, traverse_util

from soda_jax.errors import SodaError
from soda_jax.layers.t5 import T5, T5Config
from soda_jax.layers.weights import Weights
from soda_jax.runs import t5x

TINY_CHECKPOINT = "t5x/test_t5_tiny.checkpoint_0"
LARGE_ARRAYS = {
    "t5.encoder.layers.0.mlp.wi.kernel": np.random.default_rng(0).random((300, 300), np.float32),
    "t5.token_embedder.embedding": np.zeros((400, 300), np.float32),
    "t5.encoder.encoder_norm.scale": np.ones(300, np.float32),
    "t5x_state.step": np.array(7, np.int32),
}

KERNEL = np.arange(12, dtype=np.float32).reshape(3, 4)
KERNEL_DIRECTORY = "target.encoder.layers_0.kernel"
# The content of the fixture, which orbax-checkpoint 0.4.8 saved with T5X's manager options.
ORBAX_TREE = {
    "target": {"encoder": {"layers_0": {"kernel": KERNEL}}},
    "state": {
        "step": np.array(5, np.int32),
        "param_states": {
            "encoder": {"layers_0": {"kernel": {"v": 0 * KERNEL, "m": np.zeros(1, np.float32)}}}
        },
    },
}
ORBAX_ARRAYS = {
    "t5.encoder.layers.0.kernel": KERNEL,
    "t5x_state.step": np.array(5, np.int32),
    "t5x_state.param_states.encoder.layers.0.kernel.v": 0 * KERNEL,
    "t5x_state.param_states.encoder.layers.0.kernel.m": np.zeros(1, np.float32),
}


def assert_arrays_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def read_leaf_paths(path):
    tree = serialization.msgpack_restore(path.read_bytes())
    return set(traverse_util.flatten_dict(tree, is_leaf=lambda _, node: "driver" in node))


@pytest.fixture
def zarr_checkpoint(tmp_path):
    t5x.write_checkpoint(LARGE_ARRAYS, tmp_path / "checkpoint_7")
    return tmp_path / "checkpoint_7"


def test_convert_round_trips_t5x_checkpoint(run_command, tmp_path):
    original = get_shared_file(TINY_CHECKPOINT)
    converted, restored = tmp_path / "tiny.safetensors", tmp_path / "checkpoint_0"
    run_command("convert", "--source", original, "--out", converted)
    run_command("convert", "--source", converted, "--out", restored)
    assert_arrays_equal(t5x.read_checkpoint(restored), t5x.read_checkpoint(original))
    assert read_leaf_paths(restored / "checkpoint") == read_leaf_paths(original)


def test_read_checkpoint_matches_t5_array_names_and_shapes():
    arrays = t5x.read_checkpoint(get_shared_file(TINY_CHECKPOINT))
    config = T5Config(8, 4, 3, 16, 2, 2, gated_mlp=True, tied_logits=False)
    expected = Weights.create_abstract(lambda rngs: T5(config, 32128, rngs)).arrays
    assert {name: array.shape for name, array in arrays.items() if name.startswith("t5.")} == {
        f"t5.{name}": array.shape for name, array in expected.items()
    }


def test_read_checkpoint_reads_zarr_arrays_written_by_t5x():
    directory = get_shared_file("t5x/checkpoint_1")
    chunk = gzip.decompress((directory / "state.param_states.kernel/0.0").read_bytes())
    kernel = t5x.read_checkpoint(directory)["t5x_state.param_states.kernel"]
    np.testing.assert_array_equal(kernel, np.frombuffer(chunk).reshape(10, 5))


def test_write_checkpoint_round_trips_large_arrays(zarr_checkpoint):
    arrays = t5x.read_checkpoint(zarr_checkpoint)
    assert_arrays_equal({name: arrays[name] for name in LARGE_ARRAYS}, LARGE_ARRAYS)


def test_read_checkpoint_rejects_missing_zarr_array(zarr_checkpoint):
    shutil.rmtree(zarr_checkpoint / "target.encoder.layers_0.mlp.wi.kernel")
    with pytest.raises(SodaError, match="not a complete T5X checkpoint"):
        t5x.read_checkpoint(zarr_checkpoint)


def write_legacy_checkpoint(directory, has_zarray=True, location=None):
    """Write `KERNEL` by the zarr specification, one chunk per row, as three hosts would."""
    metadata = {"shape": [3, 4], "chunks": [1, 4], "compressor": {"id": "gzip", "level": 1}}
    (array_directory := directory / KERNEL_DIRECTORY).mkdir()
    for index, row in enumerate(KERNEL):
        (array_directory / f"{index}.0").write_bytes(gzip.compress(row.tobytes()))
    if has_zarray:
        fields = {"dtype": "<f4", "fill_value": None, "filters": None, "order": "C"}
        (array_directory / ".zarray").write_text(json.dumps(metadata | fields | {"zarr_format": 2}))
    location = location or {"kvstore": {"driver": "file", "path": f"{KERNEL_DIRECTORY}/"}}
    spec = {"driver": "zarr", "dtype": "float32", "metadata": metadata, **location}
    content = {"version": 3, "optimizer": {"target": {"kernel": spec}, "state": {}}}
    (directory / "checkpoint").write_bytes(serialization.msgpack_serialize(content))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"has_zarray": False},
        {"location": {"kvstore": {"driver": "gfile"}, "path": KERNEL_DIRECTORY}},
    ],
)
def test_read_checkpoint_joins_chunks(options, tmp_path):
    write_legacy_checkpoint(tmp_path, **options)
    assert_arrays_equal(t5x.read_checkpoint(tmp_path), {"t5.kernel": KERNEL})


@pytest.mark.parametrize("has_zarray", [True, False])
def test_read_checkpoint_rejects_one_missing_chunk(has_zarray, tmp_path):
    write_legacy_checkpoint(tmp_path, has_zarray)
    (tmp_path / KERNEL_DIRECTORY / "1.0").unlink()
    with pytest.raises(SodaError, match=f"{KERNEL_DIRECTORY} has missing"):
        t5x.read_checkpoint(tmp_path)


@pytest.mark.parametrize("subpath", ["", "state", "state/checkpoint"])
def test_read_checkpoint_reads_aggregated_orbax_layout(subpath):
    path = FIXTURES / "orbax_0_4_8/checkpoint_5" / subpath
    assert_arrays_equal(t5x.read_checkpoint(path), ORBAX_ARRAYS)


@pytest.mark.parametrize("name", [f"{KERNEL_DIRECTORY}/0.0", "checkpoint"])
def test_read_checkpoint_rejects_incomplete_orbax_layout(name, tmp_path):
    directory = shutil.copytree(FIXTURES / "orbax_0_4_8/checkpoint_5", tmp_path / "checkpoint_5")
    (directory / "state" / name).unlink()
    with pytest.raises(SodaError, match="has missing"):
        t5x.read_checkpoint(directory)


@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_read_checkpoint_reads_current_orbax_layout(use_ocdbt, tmp_path):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)) as checkpointer:
        checkpointer.save(tmp_path / "state", ORBAX_TREE | {"flax_mutables": {}})
    assert_arrays_equal(t5x.read_checkpoint(tmp_path), ORBAX_ARRAYS)


def read_optimizer(path):
    return serialization.msgpack_restore(path.read_bytes())["optimizer"]


def read_with_tensorstore(directory, tree):
    """Replace the specs in `tree` by their arrays, opening them as T5X does."""

    def read_leaf(leaf):
        if not isinstance(leaf, dict):
            return leaf
        leaf["kvstore"]["path"] = str(directory / leaf["kvstore"]["path"])
        del leaf["metadata"]["chunks"], leaf["metadata"]["compressor"]
        return tensorstore.open(leaf, open=True).result().read().result()

    return jax.tree.map(read_leaf, tree, is_leaf=lambda x: isinstance(x, dict) and "driver" in x)


def test_write_checkpoint_of_weights_alone_has_the_structure_that_t5x_saves(tmp_path):
    original, directory = get_shared_file(TINY_CHECKPOINT), tmp_path / "checkpoint_0"
    arrays = t5x.read_checkpoint(original)
    t5x.write_checkpoint({name: x for name, x in arrays.items() if name[:3] == "t5."}, directory)
    actual = read_with_tensorstore(directory, read_optimizer(directory / "checkpoint"))
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, read_optimizer(original))


@pytest.mark.parametrize("shape", [(128,), (127, 600), (128, 130), (130, 128)])
def test_write_checkpoint_adds_initial_adafactor_state(shape, tmp_path):
    weight, directory = np.ones(shape, np.float32), tmp_path / "checkpoint_0"
    t5x.write_checkpoint({"t5.kernel": weight}, directory)
    optimizer = read_with_tensorstore(directory, read_optimizer(directory / "checkpoint"))
    # Optax factors by the same rule as T5X, but has no momentum slot.
    moments = jax.eval_shape(optax.scale_by_factored_rms().init, weight)
    shapes = {slot: getattr(moments, slot).shape for slot in ("v", "v_row", "v_col")} | {"m": (1,)}
    expected = {slot: np.zeros(slot_shape, np.float32) for slot, slot_shape in shapes.items()}
    assert_arrays_equal(optimizer["state"]["param_states"]["kernel"], expected)
    assert_arrays_equal(optimizer["target"], {"kernel": weight})
