"""The parts of a recipe that say which losses train which model, and for how long."""

import dataclasses

import numpy as np

from soda_jax.errors import require, require_positive
from soda_jax.objectives.forward import Loss
from soda_jax.objectives.tiger import NextItem, Reconstruction
from soda_jax.optimizers.adamw import AdamW
from soda_jax.optimizers.base import Optimizer
from soda_jax.optimizers.muon import Muon
from soda_jax.tokenization.tokenizer import TokenizerInputs


@dataclasses.dataclass(frozen=True)
class Phase:
    """The objective and optimizer of one of the two models."""

    losses: tuple[Loss, ...]
    """Inner tuples are flattened, so that gin can add a term to a macro's."""
    optimizer: Optimizer

    def __post_init__(self) -> None:
        if isinstance(self.losses, tuple):
            groups = (group if isinstance(group, tuple) else (group,) for group in self.losses)
            object.__setattr__(self, "losses", sum(groups, ()))
        require(
            isinstance(self.losses, tuple)
            and self.losses
            and all(isinstance(term, Loss) for term in self.losses),
            "Phase.losses needs one loss or more, in parentheses: (@NextItem(),).",
        )
        names = [term.name for term in self.losses]
        require(
            len(set(names)) == len(names),
            f"Phase.losses has a term twice ({', '.join(names)}); keep one.",
        )

    @property
    def active_losses(self) -> tuple[Loss, ...]:
        return tuple(term for term in self.losses if term.weight)


@dataclasses.dataclass(frozen=True)
class Pretraining:
    """Training of the tokenizer alone, on the catalogue, after `Tokenizer.fit`."""

    phase: Phase = Phase((Reconstruction(),), AdamW(weight_decay=1e-4, warmup=0.02))
    epochs: int = 150
    batch_size: int = 1024
    restart_every: int = 5
    """Epochs between restarts of dead codes; 0 for none."""
    fit_on_one_batch: bool = dataclasses.field(default=False, metadata={"digest_omits": False})
    """Initializes the codebooks from one random batch, as TIGER does."""
    id_checkpoints: int = dataclasses.field(default=1, metadata={"digest_omits": 1})
    """Recommender epochs rotate through the IDs of this many latest checkpoints, as in MTGRec.
    A stage's last epoch, validation and the exported model use the final IDs."""
    id_checkpoint_every: int = dataclasses.field(default=1, metadata={"digest_omits": 1})
    """Pretraining epochs between those checkpoints."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "id_checkpoints", "id_checkpoint_every")

    @property
    def earlier_id_epochs(self) -> range:
        """The completed epochs at each of `id_checkpoints` but the final one."""
        interval = self.id_checkpoint_every
        return range(self.epochs - (self.id_checkpoints - 1) * interval, self.epochs, interval)

    def select_fit_inputs(self, inputs: TokenizerInputs) -> TokenizerInputs:
        """Return the inputs of `Tokenizer.fit`."""
        if not self.fit_on_one_batch:
            return inputs
        items = np.random.default_rng(inputs.seed).permutation(inputs.distinct_items)
        return dataclasses.replace(inputs, distinct_items=np.sort(items[: self.batch_size]))


@dataclasses.dataclass(frozen=True)
class Distillation:
    """Adds generated copies of the log to a stage, whose targets are a teacher's distributions."""

    teacher: str = "default.gin"
    """A gin file, which is trained first, or a finished run on the same data."""
    copies: int = 3
    replace_rate: float = 0.7
    """The share of a copy's events that are replaced with another of the teacher's candidates."""
    candidates: int = 32
    """The teacher's top items, to which its distribution is truncated."""
    max_events: int = 1_000_000
    """Of all copies together. A larger log has only a sample of its users copied."""

    def __post_init__(self) -> None:
        require_positive(self, "copies", "candidates", "max_events")
        require(
            not isinstance(self.replace_rate, float | int) or self.replace_rate <= 1,
            f"Distillation.replace_rate is {self.replace_rate}; set it to at most 1.",
        )


@dataclasses.dataclass(frozen=True)
class Stage:
    """Recommender epochs, which start from the best models so far, with new optimizer states."""

    recommender: Phase = Phase((NextItem(),), Muon())
    tokenizer: Phase | None = None
    """With one, tokenizer epochs alternate with the recommender's, and each reassigns the IDs."""
    tokenizer_every: int = 1
    """Recommender epochs per tokenizer epoch: ETEGRec's cycle length minus one."""
    share: float = 1.0
    """Of `Recipe.epochs`, relative to the other stages."""
    patience: int = 3
    """Consecutive validations without a better NDCG@10 that end the stage."""
    min_improvement: float = dataclasses.field(default=0.0, metadata={"digest_omits": 0})
    """A better NDCG@10 counts against `patience` too, unless it is better by this fraction."""
    distillation: Distillation | None = dataclasses.field(
        default=None, metadata={"digest_omits": None}
    )

    def __post_init__(self) -> None:
        require_positive(self, "tokenizer_every", "patience")
        require(
            self.tokenizer or self.tokenizer_every == 1,
            "Stage.tokenizer_every has no effect without Stage.tokenizer; remove it.",
        )
