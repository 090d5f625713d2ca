"""The protocol of a backbone, which reads a history and generates the next item's ID."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree
from scipy import sparse

from soda_jax.data.batches import Batch
from soda_jax.kernels.dropout import Dropout
from soda_jax.models.catalogue import Catalogue, CatalogueSizes

MASKED_LOGIT = -1e10


class DecodedTargets(NamedTuple):
    """The result of `Backbone.decode_targets`."""

    logits: Float[Array, "row target level code"]
    states: Float[Array, "row target level width"] | None = None
    """The decoder's outputs, which `PreferenceSemanticAlignment` reads."""
    level_logits: tuple[Float[Array, "row target _code"], ...] = ()
    """If given, `logits` without the trailing codes that no item has, which `NextItem` skips."""

    @classmethod
    def from_levels(
        cls,
        level_logits: Sequence[Float[Array, "row target _code"]],
        states: Float[Array, "row target level width"],
        codebook_size: int,
    ) -> DecodedTargets:
        padded = [
            jax.lax.pad(x, MASKED_LOGIT, [(0, 0, 0)] * 2 + [(0, codebook_size - x.shape[-1], 0)])
            for x in level_logits
        ]
        return cls(jnp.stack(padded, axis=-2), states, tuple(level_logits))


def average_states(
    states: Float[Array, "row token width"], token_mask: Bool[Array, "row target token"]
) -> Float[Array, "row target width"]:
    """Return the mean of the states that each target may read."""
    return (token_mask / jnp.sum(token_mask, axis=-1, keepdims=True)) @ states


class BackboneConfig:
    """A value of `Recipe.generator`. Subclass it as a frozen dataclass, and define `build`.

    A run stores the class's name and its fields, which must be numbers, strings, booleans, None,
    tuples or frozen dataclasses.

    Attributes:
        max_history: The number of latest items that the backbone reads.
        one_pass: Whether every slot of a training row has a target, which requires causal
            attention. Otherwise each history has one target, after its last item.
        precision: Of the operands of the heads' matrix products.
        projection_layers: Hidden widths of the head that maps a history to the latent space.
        uses_semantic_ids: If false, the run has no tokenizer, and an ID is the item's index.
        scores_by_content: Whether the backbone reads `Catalogue.content` and `Catalogue.siblings`,
            and can score an item that it was not trained on.
    """

    max_history: int = 20
    one_pass: bool = False
    precision: str = "auto"
    projection_layers: tuple[int, ...] = ()
    uses_semantic_ids: ClassVar[bool] = True
    scores_by_content: ClassVar[bool] = False

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> Backbone:
        """Create the backbone.

        Args:
            sizes: The sizes of the catalogue and its IDs.
            rngs: The source of initial weights.

        Returns:
            A backbone whose array shapes depend only on this config and `sizes`.
        """
        raise NotImplementedError


class Backbone(nnx.Module):
    """An autoregressive model of IDs. A subclass defines `encode_history` and `decode_step`.

    SODA's and ETEGRec's losses also need `pool_history`, and the item head needs that and
    `embed_items`. All methods run under `jax.jit`.

    Args:
        config: The config that built it.
        sizes: The sizes that it was built for.
        width: The dimension of its hidden states, which the heads read.
    """

    def __init__(self, config: BackboneConfig, sizes: CatalogueSizes, width: int):
        self.config, self.sizes, self.width = config, sizes, width

    @property
    def group_count(self) -> int:
        """The number of groups of an ID's codes that are independent, given the history.

        Level `l` is in group `l % group_count`, and depends only on that group's earlier levels.
        An item's score is the mean of its groups' log-probabilities. Either every group
        identifies the item by itself, or every group is one code.
        """
        return 1

    def fit(self, catalogue: Catalogue) -> None:
        """Set arrays from the data, in place: once, outside `jax.jit` and before training.

        Args:
            catalogue: The item tables, as host arrays.
        """

    def encode_history(
        self, catalogue: Catalogue, batch: Batch, dropout: Dropout, for_search: bool
    ) -> Any:
        """Compute all that decoding needs from the histories.

        Args:
            catalogue: The tables that `batch.items` indexes.
            batch: Packed histories. A target may read only the slots in
                `batch.compute_history_mask()`, and never `batch.targets`.
            dropout: Applies the recipe's dropout in training, and is the identity otherwise.
            for_search: If true, each row has one target, which many beams will decode.

        Returns:
            The context: any value, which the other methods receive unchanged.
        """
        raise NotImplementedError

    def decode_step(
        self,
        context: Any,
        level: int,
        previous_codes: Int[Array, "row query"],
        cache: PyTree,
        dropout: Dropout,
    ) -> tuple[Float[Array, "row query code"], PyTree]:
        """Compute the logits of one level's code.

        The query axis holds a row's targets in training. In search it holds the beams of the
        row's only target, so arrays of the context with a target axis broadcast against it.

        Args:
            context: The result of `encode_history`.
            level: The index of the code to predict, from 0.
            previous_codes: Each query's code at the previous level, `level - group_count`; zeros
                if there is none.
            cache: What the previous level returned; None if there is none.
            dropout: As in `encode_history`.

        Returns:
            The logits, which may omit trailing codes that no item has, and a cache whose arrays
            all start with the axes `[row, query]`, along which beam search reorders them.
        """
        raise NotImplementedError

    def decode_targets(
        self, context: Any, ids: Int[Array, "row target level"], dropout: Dropout
    ) -> DecodedTargets:
        """Decode with teacher forcing; by default, with one `decode_step` per level.

        Args:
            context: The result of `encode_history`.
            ids: The targets' IDs, or their first levels.
            dropout: As in `encode_history`.

        Returns:
            The outputs at each level, given the true codes before it.
        """
        level_count, stride = ids.shape[-1], self.group_count
        groups = [
            self.decode_group(context, group, ids[..., group::stride], dropout)
            for group in range(min(stride, level_count))
        ]
        logits = [groups[level % stride][level // stride] for level in range(level_count)]
        return DecodedTargets(jnp.stack(logits, axis=-2))

    def decode_group(
        self, context: Any, group: int, ids: Int[Array, "row query step"], dropout: Dropout
    ) -> list[Float[Array, "row query code"]]:
        """Return the logits of each level of one group, given that group's codes `ids`."""
        codes, cache, logits = jnp.zeros_like(ids[..., 0]), None, []
        for step in range(ids.shape[-1]):
            level = group + step * self.group_count
            level_dropout = dropout.fold_in(f"level {level}")
            level_logits, cache = self.decode_step(context, level, codes, cache, level_dropout)
            logits.append(level_logits)
            codes = ids[..., step]
        return logits

    def pool_history(self, context: Any) -> Float[Array, "row target width"]:
        """Return one vector for each target's history, which SODA's loss quantizes softly."""
        raise NotImplementedError

    def summarize_history(self, context: Any) -> Float[Array, "row target width"]:
        """Return the input of the item head; by default, `pool_history`."""
        return self.pool_history(context)

    def embed_items(
        self, catalogue: Catalogue, items: Int[Array, "*batch"], dropout: Dropout
    ) -> Float[Array, "*batch width"]:
        """Return one vector for each item, which the item head compares with a history's."""
        raise NotImplementedError

    def interpolate_items(
        self, catalogue: Catalogue, weights: sparse.csr_array
    ) -> Float[np.ndarray, "new dim"]:
        """Return the `Catalogue.vectors` of new items, for a backbone that `scores_by_content`.

        Args:
            catalogue: The trained items' tables, as host arrays.
            weights: For each new item, weights of trained items that sum to 1.

        Returns:
            By default, the weighted means of those items' vectors.
        """
        return weights @ catalogue.vectors
