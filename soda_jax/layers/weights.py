"""An NNX module as a pytree of named arrays, which jit, optax and safetensors all accept."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx, struct
from jaxtyping import Array, ArrayLike

from soda_jax.errors import require


@struct.dataclass
class Weights[Module: nnx.Module]:
    """Hold the arrays and the static structure of an NNX module as an immutable pytree.

    Args:
        arrays: The leaves by dotted attribute path, such as
            `t5.encoder.layers.0.attention.query.kernel`.
        graph: The structure of the module, which is static under jit.
        constant_names: The paths of the arrays that are no `nnx.Param`, which do not train.

    Example:
        >>> weights = Weights.from_module(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> sorted(weights.arrays)
        ['bias', 'kernel']
        >>> linear = weights.replace_arrays({"bias": jax.numpy.ones(3)}).to_module()
        >>> linear(jax.numpy.zeros(2)).tolist()
        [1.0, 1.0, 1.0]
    """

    arrays: dict[str, Array]
    graph: nnx.GraphDef[Module] = struct.field(pytree_node=False)
    constant_names: frozenset[str] = struct.field(pytree_node=False, default=frozenset())

    @property
    def parameters(self) -> dict[str, Array]:
        return {name: x for name, x in self.arrays.items() if name not in self.constant_names}

    @classmethod
    def from_module(cls, module: Module) -> Weights[Module]:
        """Split a module into its arrays and its structure.

        Args:
            module: The module, which is not modified.

        Returns:
            Weights that share their arrays with `module`.

        Raises:
            SodaError: If `module` holds a random number generator.
        """
        graph, state = nnx.split(module)
        leaves = {".".join(map(str, path)): leaf for path, leaf in nnx.to_flat_state(state)}
        require(
            not any(isinstance(leaf, nnx.RngState) for leaf in leaves.values()),
            f"{type(module).__name__} holds random state, as nnx.Dropout does, which would never "
            "advance; use the `dropout` argument of its methods instead.",
        )
        arrays = {
            name: leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
            for name, leaf in leaves.items()
        }
        constant_names = (name for name, leaf in leaves.items() if not isinstance(leaf, nnx.Param))
        return cls(arrays, graph, frozenset(constant_names))

    @classmethod
    def create_abstract(cls, build_module: Callable[[nnx.Rngs], Module]) -> Weights[Module]:
        """Trace the structure of a module without allocating or initializing its arrays.

        Args:
            build_module: Constructs the module from random number generators.

        Returns:
            Weights whose arrays are `jax.ShapeDtypeStruct`s, to be filled by `load_arrays`.
        """
        return jax.eval_shape(lambda: cls.from_module(build_module(nnx.Rngs(0))))

    def to_module(self) -> Module:
        """Reconstruct the module. This also works under jit and grad.

        Returns:
            A new module that uses `arrays`.
        """
        arrays_by_path: dict[Any, Any] = {
            tuple(int(part) if part.isdigit() else part for part in name.split(".")): array
            for name, array in self.arrays.items()
        }
        return nnx.merge(self.graph, nnx.from_flat_state(arrays_by_path))

    def replace_arrays(self, arrays: Mapping[str, ArrayLike]) -> Weights[Module]:
        """Replace a subset of the arrays, without validation.

        Args:
            arrays: New values by dotted path, with the same shapes as the values they replace.

        Returns:
            A copy with the new values.
        """
        return Weights({**self.arrays, **arrays}, self.graph, self.constant_names)  # type: ignore[dict-item]

    def load_arrays(
        self, arrays: Mapping[str, Array], source: str, prefix: str = ""
    ) -> Weights[Module]:
        """Replace all arrays under a prefix, after validating their names and shapes.

        Args:
            arrays: New values by dotted path. Paths outside `prefix` are ignored.
            source: The origin of `arrays`, such as a file name, for the error message.
            prefix: Only paths that start with this string are replaced.

        Returns:
            A copy with the new values.

        Raises:
            SodaError: If an array under `prefix` is missing, unexpected or of a different shape.
        """
        expected_shapes = _get_shapes(self.arrays, prefix)
        actual_shapes = _get_shapes(arrays, prefix)
        for name in sorted(expected_shapes.keys() | actual_shapes.keys()):
            require(
                expected_shapes.get(name) == actual_shapes.get(name),
                f"{source} does not fit the model: {name} is {actual_shapes.get(name, 'missing')} "
                f"in the source and {expected_shapes.get(name, 'missing')} in the model; "
                "use weights and settings with the same sizes.",
            )
        return self.replace_arrays({name: arrays[name] for name in expected_shapes})


def _get_shapes(arrays: Mapping[str, Array], prefix: str) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items() if name.startswith(prefix)}
