"""Estimates memory and communication on 8, 64 and 256 devices, by compiling for virtual CPUs.

python benchmarks/meshes.py
"""

import math

from harness.process import configure_timed_process
lazy import jax
lazy from compiled_steps import measure_costs, trace_step
lazy from harness.markdown import format_row, format_table

import soda_jax
lazy from soda_jax.runtime.mesh import Mesh

ITEM_COUNT, VECTOR_DIM, ROWS_PER_DEVICE = 10 * 2**20, 64, 8
DEVICE_COUNTS = 8, 64, 256
_ONE_PASS = "soda_tiger.gin", "one_pass.gin"
# A label, the gin files, the trained model, and the mesh axes.
CASES = (
    ("Rescored T5", ("rescored_t5.gin",), "recommender", {"data": -1}),
    ("One-pass TIGER", ("tiger.gin", "one_pass.gin"), "recommender", {"data": -1}),
    ("One-pass SODA-T", _ONE_PASS, "recommender", {"data": -1}),
    ("Its tokenizer's step", _ONE_PASS, "tokenizer", {"data": -1}),
    ("At T5-Small's size", (*_ONE_PASS, "t5_small.gin"), "recommender", {"fsdp": -1}),
    ("The same", (*_ONE_PASS, "t5_small.gin"), "recommender", {"fsdp": -1, "tensor": 4}),
)


def create_mesh(axes: dict[str, int], device_count: int) -> Mesh:
    """Resolve -1 for the first `device_count` devices, instead of for all of them."""
    inferred_size = device_count // abs(math.prod(axes.values()))
    return Mesh.create({axis: inferred_size if size == -1 else size for axis, size in axes.items()})


def print_estimates() -> None:
    print(format_table(["Model", "Mesh", *(f"{count} devices" for count in DEVICE_COUNTS)]))
    for label, gin_files, model_name, axes in CASES:
        recipe, cells = soda_jax.load_recipe(*gin_files, **{"RqVaeConfig.levels": 4}), []
        for device_count in DEVICE_COUNTS:
            row_count, mesh = ROWS_PER_DEVICE * device_count, create_mesh(axes, device_count)
            traced = trace_step(recipe, model_name, ITEM_COUNT, VECTOR_DIM, row_count, mesh)  # type: ignore[arg-type]
            cells.append(" / ".join(f"{size / 1e6:,.0f}" for size in measure_costs(traced)))
        print(format_row([label, f"`{axes}`", *cells]), flush=True)


def main() -> None:
    with configure_timed_process():
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", max(DEVICE_COUNTS))
        print_estimates()


if __name__ == "__main__":
    main()
