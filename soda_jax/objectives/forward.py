"""The protocol of a loss term, and the forward pass that terms read."""

import re
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from soda_jax.data.batches import Batch
from soda_jax.errors import SodaError, require
from soda_jax.kernels.distributions import compute_entropy_bits
from soda_jax.kernels.dropout import Dropout
from soda_jax.kernels.reductions import log_softmax
from soda_jax.models.backbone import DecodedTargets
from soda_jax.models.catalogue import Catalogue
from soda_jax.models.sequence_model import SequenceModel
from soda_jax.tokenization.tokenizer import Quantization, Tokenizer


class Forward:
    """The tokenizer and the model on one batch, whose rows are flattened to one axis of targets.

    Each property is computed when a term first reads it, so a step pays only for what its terms
    use, and for shared work once.

    Attributes:
        catalogue: The item tables.
        batch: The packed histories and their targets.
        dropout: The model's dropout; the identity in tokenizer steps.
        key: A random key that is new at every step.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        model: SequenceModel | None,
        catalogue: Catalogue,
        batch: Batch,
        dropout: Dropout = Dropout(),
        key: PRNGKeyArray | None = None,
    ):
        self._tokenizer, self._model = tokenizer, model
        self.catalogue, self.batch, self.dropout = catalogue, batch, dropout
        self.key = jax.random.key(0) if key is None else key

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise SodaError("A loss reads the tokenizer, but this backbone has none; remove it.")
        return self._tokenizer

    @property
    def model(self) -> SequenceModel:
        if self._model is None:
            raise SodaError(
                "A loss in Pretraining.phase reads histories, which pretraining does not have; "
                "move it to a Stage."
            )
        return self._model

    @cached_property
    def targets(self) -> Int[Array, " target"]:
        return jnp.ravel(self.batch.targets)

    @cached_property
    def users(self) -> Int[Array, " target"]:
        return jnp.ravel(self.batch.users)

    @cached_property
    def real(self) -> Bool[Array, " target"]:
        """False for padding."""
        return jnp.ravel(self.batch.target_mask)

    @cached_property
    def distinct_mask(self) -> Bool[Array, " target"]:
        """True for one example of each target item."""
        items = jnp.where(self.real, self.targets, -1)
        order = jnp.argsort(items)
        return self.real.at[order].set(jnp.diff(items[order], prepend=-1) > 0)

    @cached_property
    def context(self) -> Any:
        """The result of `Backbone.encode_history`."""
        return self.model.backbone.encode_history(self.catalogue, self.batch, self.dropout, False)

    def _decode_levels(self, level_count: int | None) -> DecodedTargets:
        context, ids = self.context, self.catalogue.ids[self.batch.targets][..., :level_count]
        decoded = self.model.backbone.decode_targets(context, ids, self.dropout)
        return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), decoded)

    @cached_property
    def decoded(self) -> DecodedTargets:
        return self._decode_levels(None)

    @property
    def logits(self) -> Float[Array, "target level code"]:
        return self.decoded.logits

    @cached_property
    def preferences(self) -> Float[Array, "target dim"]:
        """A projection of the decoder's first output, which depends on no code of the target."""
        # Decoding one level is cheaper, unless an earlier term has decoded them all.
        states = (self.decoded if "decoded" in vars(self) else self._decode_levels(1)).states
        if states is None or not self.model.heads.preference_dim:
            raise SodaError(
                'Forward.preferences requires "preferences" in the needs of the loss, and a '
                "backbone whose decode_targets returns states."
            )
        return self.model.preference_projection(states[:, 0])

    @cached_property
    def history_latents(self) -> Float[Array, "target latent"]:
        """A projection of the pooled history to the tokenizer's latent space."""
        require(
            self.model.heads.latent_dim,
            'Forward.history_latents requires "latents" in the needs of the loss, a tokenizer, '
            "and a backbone that defines pool_history.",
        )
        pooled = self.model.backbone.pool_history(self.context)
        return self.model.history_projection(pooled.reshape(len(self.targets), -1))

    @cached_property
    def target_latents(self) -> Float[Array, "target latent"]:
        if self.catalogue.latents is not None:
            return self.catalogue.latents[self.targets]
        return self.tokenizer.compute_training_latents(self.catalogue.vectors[self.targets])

    @cached_property
    def quantization(self) -> Quantization:
        """Of `target_latents`."""
        return self.tokenizer.quantize(self.target_latents, self.distinct_mask)

    @cached_property
    def reconstructions(self) -> Float[Array, "target dim"]:
        return self.tokenizer.reconstruct(self.quantization.latents)

    @property
    def tokenizer_precision(self) -> str:
        return getattr(self.tokenizer.config, "precision", "auto")

    def compute_soft_assignments(
        self, temperature: Float[Array, ""] | float, plus_distance: bool = False
    ) -> tuple[Float[Array, "target level code"], Float[Array, "target level code"]]:
        """Return log-probabilities of the codes, for the pooled history and for the target.

        With `plus_distance`, they are `softmax(+distance / temperature)`, which favours the
        farthest codeword. Residuals still follow the nearest one.
        """
        history, target = (
            self.tokenizer.compute_soft_assignments(latents, temperature)
            for latents in (self.history_latents, self.target_latents)
        )
        # Log-probabilities are logits up to a constant, so negating them suits any tokenizer.
        return (log_softmax(-history), log_softmax(-target)) if plus_distance else (history, target)


def masked_mean(values: Float[Array, " target"], mask: Bool[Array, " target"]) -> Float[Array, ""]:
    """Average `values` where `mask` is true.

    Args:
        values: One value per target.
        mask: Usually `Forward.real`.

    Returns:
        The mean, or 0 if `mask` is all false.
    """
    return jnp.sum(jnp.where(mask, values, 0)) / jnp.maximum(jnp.sum(mask), 1)


def compute_level_entropies(
    log_p: Float[Array, "target level code"], mask: Bool[Array, " target"], prefix: str = ""
) -> dict[str, Float[Array, ""]]:
    """Return the mean entropy in bits at each level, as the diagnostics `{prefix}entropy_1`, ..."""
    return {
        f"{prefix}entropy_{level}": masked_mean(bits, mask)
        for level, bits in enumerate(compute_entropy_bits(log_p).T, 1)
    }


class Loss(struct.PyTreeNode):
    """A weighted term of a phase's objective. Subclass it and define `__call__`.

    Fields are traced, so changing their values recompiles nothing.

    Attributes:
        weight: The term's coefficient. At 0 the term is not computed.
        start: The fraction of its stage after which the term counts.
        needs: What the run has to build for the term: any of "latents" (`history_latents`),
            "quantization", "soft_assignments", "codebooks", "collaborative", "preferences" and
            "item_head".
    """

    weight: float = 1.0
    start: float = 0.0

    needs: ClassVar[tuple[str, ...]] = ("latents",)

    @property
    def name(self) -> str:
        """The term's key in the metrics: `NextItem` is `next_item`."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    def __call__(self, forward: Forward) -> Float[Array, ""]:
        """Compute the term.

        Args:
            forward: Both models' outputs on the batch.

        Returns:
            The unweighted loss, as a mean over the targets.
        """
        raise NotImplementedError

    def compute_diagnostics(self, forward: Forward) -> dict[str, Float[Array, ""]]:
        """Return additional metrics, which are logged as `{name}_{key}`."""
        return {}

    def prepare_epoch(
        self, codebooks: Float[Array, "level code dim"] | None, key: PRNGKeyArray
    ) -> Loss:
        """Return the term for the next epoch, given the tokenizer's codebooks, if it has any."""
        return self

    def check_settings(self) -> None:
        """Raise `SodaError` for invalid field values. `Recipe` calls this."""
