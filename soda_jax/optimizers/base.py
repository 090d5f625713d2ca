"""The base class of optimizers and their learning-rate schedules."""

import optax
from flax import struct
from jaxtyping import Array, Float, Int

type Arrays = dict[str, Array]


class Optimizer(struct.PyTreeNode):
    """Combine gradient clipping, a learning-rate schedule and an optax update rule.

    A subclass implements `get_learning_rate` and `create_update_rule`, and may override
    `get_final_weights`. An optimizer is an immutable pytree whose fields are traced under jit, so
    changing a hyperparameter causes no recompilation. Declare a field that must be a Python value
    with `flax.struct.field(pytree_node=False)`.

    Args:
        learning_rate: Peak learning rate of the schedule.
        max_gradient_norm: Gradients are clipped to this global L2 norm before the update rule.

    Example:
        >>> class Sgd(Optimizer):
        ...     def get_learning_rate(self, step, step_count):
        ...         return self.learning_rate * (1 - step / step_count)
        ...
        ...     def create_update_rule(self, learning_rate):
        ...         return optax.sgd(learning_rate)
        >>> import jax.numpy as jnp
        >>> gradients = {"bias": jnp.array(4.0)}
        >>> transformation = Sgd(learning_rate=0.5).create_transformation(5, 10)
        >>> updates, _ = transformation.update(gradients, transformation.init(gradients))
        >>> float(updates["bias"])
        -0.25
    """

    learning_rate: float = 1e-3
    max_gradient_norm: float = 1.0

    def create_transformation(
        self, step: Int[Array, ""], step_count: Int[Array, ""]
    ) -> optax.GradientTransformation:
        """Create the gradient transformation for one training step.

        Args:
            step: Zero-based index of the step within its training stage.
            step_count: Total steps in the stage.

        Returns:
            Gradient clipping followed by the update rule at the scheduled learning rate.
        """
        return optax.chain(
            optax.clip_by_global_norm(self.max_gradient_norm),
            self.create_update_rule(self.get_learning_rate(step, step_count)),
        )

    def get_learning_rate(
        self, step: Int[Array, ""], step_count: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Evaluate the learning-rate schedule.

        Args:
            step: Zero-based index of the step within its training stage. It may be traced.
            step_count: Total steps in the stage. It may be traced.

        Returns:
            The learning rate at `step`.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def create_update_rule(self, learning_rate: Float[Array, ""]) -> optax.GradientTransformation:
        """Create the transformation that maps clipped gradients to weight updates.

        Args:
            learning_rate: The result of `get_learning_rate` for the current step.

        Returns:
            A transformation whose state has the same structure for every `learning_rate`, since
            that state is carried between steps and stored in checkpoints.

        Raises:
            NotImplementedError: If the subclass does not override this method.
        """
        raise NotImplementedError

    def get_final_weights(self, arrays: Arrays, state: optax.OptState) -> Arrays:
        """Select the recommender weights to validate and save.

        Args:
            arrays: The weights after the latest step, by dotted path.
            state: The state of the transformation after that step.

        Returns:
            `arrays` by default. A subclass may return other weights, such as a running average.
        """
        return arrays
