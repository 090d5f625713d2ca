"""The device mesh and all sharding rules."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import NamedSharding, PartitionSpec

from soda_jax.errors import require
from soda_jax.runtime.cluster import report_idle_accelerator

AXES = "data", "fsdp", "tensor"
TRIAL_AXIS = "trial"
_BATCH_AXES = "data", "fsdp"

# The mesh axes that shard the two dimensions of a matrix and its optimizer state; the first match
# applies. Dimensions that are not divisible by the axis size, and unmatched arrays, are replicated.
_WEIGHT_RULES = (
    (r"\b(out|wo)\.kernel$", ("tensor", "fsdp")),
    (r"\bkernel$", ("fsdp", "tensor")),
    (r"\b(item_)?embedding$", ("fsdp", None)),
)
# Tables with one row per item. They are sharded over all devices if large, or if `fsdp` > 1.
_ITEM_TABLE_PATTERN = r"\b(vectors|content|latents|collaborative|keys)$"
LARGE_TABLE_BYTES = 2**28


def format_key_path(path: Any) -> str:
    """Format a pytree key path as a dotted name."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


@dataclasses.dataclass(frozen=True)
class Mesh:
    """A JAX mesh over `AXES`, with the rules that shard weights, item tables and batches."""

    devices: jax.sharding.Mesh

    @classmethod
    def create(cls, axes: Mapping[str, int] | None = None) -> Mesh:
        """Create a mesh from sizes for any of `AXES`. One may be -1, for all remaining devices."""
        report_idle_accelerator()
        axes, devices = {"data": -1} if axes is None else axes, jax.devices()
        error_message = (
            f"The mesh {axes!r} does not fit the {len(devices)} available device(s); "
            "set positive sizes for any of data, fsdp and tensor, or -1 for the remaining devices."
        )
        require(isinstance(axes, Mapping) and set(axes) <= set(AXES), error_message)
        sizes = [axes.get(name, 1) for name in AXES]
        require(
            all(type(size) is int and (size > 0 or size == -1) for size in sizes), error_message
        )
        inferred_size = len(devices) // abs(math.prod(sizes))
        shape = [inferred_size if size == -1 else size for size in sizes]
        needs_all_devices = -1 in sizes or jax.process_count() > 1
        if math.prod(shape) == len(devices):
            grid = mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True)
        else:
            require(inferred_size and not needs_all_devices, error_message)
            grid = np.reshape(devices[: math.prod(shape)], shape)
        return cls(jax.sharding.Mesh(grid, AXES))

    def split_trials(self, trial_count: int) -> Mesh:
        """Move devices from `data` to a leading trial axis, across which nothing is exchanged."""
        data_size, *other_sizes = (self.devices.shape[axis] for axis in AXES)
        size = max(size for size in range(1, trial_count + 1) if data_size % size == 0)
        grid = self.devices.devices.reshape(size, -1, *other_sizes)
        return Mesh(jax.sharding.Mesh(grid, (TRIAL_AXIS, *AXES)))

    @property
    def size(self) -> int:
        return self.devices.size

    @property
    def trial_shard_count(self) -> int:
        return self.devices.shape.get(TRIAL_AXIS, 1)

    @property
    def batch_shard_count(self) -> int:
        return math.prod(self.devices.shape[axis] for axis in _BATCH_AXES)

    @functools.cached_property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.devices, PartitionSpec(_BATCH_AXES))

    def _is_sharded_table(self, name: str, array: Any) -> bool:
        if self.size == 1 or np.ndim(array) != 2 or not re.search(_ITEM_TABLE_PATTERN, name):
            return False
        is_large = array.size * array.dtype.itemsize > LARGE_TABLE_BYTES
        return is_large or self.devices.shape["fsdp"] > 1

    def get_sharding(self, name: str, array: Any) -> NamedSharding:
        """Return the sharding that the rules assign to `array` at the dotted path `name`."""
        axes: tuple[Any, ...] = ()
        if self._is_sharded_table(name, array):
            axes = (AXES,)
        elif np.ndim(array) == 2:
            rule = next((rule for pattern, rule in _WEIGHT_RULES if re.search(pattern, name)), ())
            axes = tuple(
                axis
                if axis and (axis_size := self.devices.shape[axis]) > 1 and length % axis_size == 0
                else None
                for axis, length in zip(rule, array.shape, strict=False)
            )
        return NamedSharding(self.devices, PartitionSpec(*axes) if any(axes) else PartitionSpec())

    def get_shardings(self, tree: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, leaf: self.get_sharding(format_key_path(path), leaf), tree
        )

    def shard_arrays[Tree](self, tree: Tree) -> Tree:
        """Put `tree` on the devices according to the rules. A host reads only its local shards.

        A sharded item table is padded with zero rows to a multiple of the device count.
        """

        def shard_array(path: Any, array: Any) -> Any:
            name, shape = format_key_path(path), np.shape(array)
            sharding = self.get_sharding(name, array)
            if self._is_sharded_table(name, array):
                shape = (len(array) + -len(array) % self.size, shape[1])
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                return jax.device_put(array, sharding)
            if shape == np.shape(array) and sharding.is_fully_addressable:
                return jax.device_put(array, sharding)
            if not shape:
                scalar = array if isinstance(array, jax.Array) else np.asarray(array)
                return jax.make_array_from_callback((), sharding, lambda _: scalar)
            host_array, rows_per_shard = np.asarray(array), sharding.shard_shape(shape)[0]
            return jax.make_array_from_callback(
                shape, sharding, lambda index: _pad_rows(host_array[index], rows_per_shard)
            )

        return jax.tree.map_with_path(shard_array, tree)

    @functools.cache  # noqa: B019  A process creates few meshes, and they live until it exits.
    def _get_local_row_indices(self, row_count: int) -> np.ndarray:
        shards = self.batch_sharding.addressable_devices_indices_map((row_count,)).values()
        return np.unique([np.arange(row_count)[shard] for shard in shards])

    def select_local_rows(
        self, array: np.ndarray, fill_value: int = 0, row_multiple: int = 1
    ) -> np.ndarray:
        """Return this host's rows, padded with `fill_value` to a `row_multiple` per shard."""
        row_count = len(array) + -len(array) % (self.batch_shard_count * row_multiple)
        padded = _pad_rows(array, row_count, fill_value)
        if jax.process_count() == 1:
            return padded
        return padded[self._get_local_row_indices(row_count)]

    def assemble_global_batch[Tree](self, local_rows: Tree) -> Tree:
        """Build the batch for a jitted function from the `local_rows` of every host."""
        if jax.process_count() == 1:
            return local_rows
        return jax.make_array_from_process_local_data(self.batch_sharding, local_rows)

    def shard_batch[Tree](self, batch: Tree) -> Tree:
        """Build the batch for a jitted function from arrays that are identical on every host."""
        return self.assemble_global_batch(jax.tree.map(self.select_local_rows, batch))


def _pad_rows(array: np.ndarray, row_count: int, fill_value: int = 0) -> np.ndarray:
    if len(array) == row_count:
        return array
    padding = np.full((row_count - len(array), *array.shape[1:]), fill_value, array.dtype)
    return np.concatenate([array, padding])


def _constrain_sharding(x: jax.Array, *axes: Any) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.size <= 1 else jax.lax.with_sharding_constraint(x, PartitionSpec(*axes))


def constrain_to_batch_sharding(x: jax.Array) -> jax.Array:
    """Shard activations like the batch under jit, so that XLA gathers the weights instead."""
    return _constrain_sharding(x, _BATCH_AXES)


def map_sharded_matrices(function: Callable[[jax.Array], jax.Array], stack: jax.Array) -> jax.Array:
    """Apply `function` under jit to a `stack` resharded so that devices hold complete matrices.

    The input and output are sharded like kernels, and resharding moves one mesh axis at a time.
    Without these constraints XLA transfers the matrices individually or replicates the stack.
    `function` also receives the zero matrices that pad `stack` to a multiple of the device count.
    """
    layouts = (None, "fsdp", "tensor"), AXES, (_BATCH_AXES, None, "tensor"), (AXES,)
    matrix_count, device_count = len(stack), max(jax.sharding.get_abstract_mesh().size, 1)
    stack = jnp.pad(stack, ((0, -matrix_count % device_count), (0, 0), (0, 0)))
    for layout in layouts:
        stack = _constrain_sharding(stack, *layout)
    stack = function(stack)
    for layout in reversed(layouts):
        stack = _constrain_sharding(stack, *layout)
    return stack[:matrix_count]
