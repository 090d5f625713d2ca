"""Everything that defines a training run. A method is a recipe, never a branch in the code."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from soda_jax.config.fields import (
    check_field_types,
    format_setting,
    is_config,
    iterate_config_fields,
)
from soda_jax.config.schedule import Phase, Pretraining, Stage
from soda_jax.embeddings.vector_config import VectorConfig
from soda_jax.errors import require, require_choice, require_positive
from soda_jax.models.backbone import BackboneConfig
from soda_jax.models.content_decoder_config import ContentDecoderConfig
from soda_jax.models.generator_config import GeneratorConfig
from soda_jax.models.sasrec import SasRecConfig
from soda_jax.objectives.forward import Loss
from soda_jax.objectives.tiger import NextItem
from soda_jax.optimizers.adamw import AdamW
from soda_jax.optimizers.base import Optimizer
from soda_jax.optimizers.muon import Muon
from soda_jax.retrieval.scorers import Scorer
from soda_jax.tokenization.rq_vae import RqVaeConfig
from soda_jax.tokenization.tokenizer import TokenizerConfig

METRIC_CUTOFFS = 5, 10, 20
_MIN_COLLABORATIVE_STEPS = 64


@dataclasses.dataclass(frozen=True)
class Collaborative:
    """The SASRec whose item embeddings are the collaborative vectors, if a run needs those.

    It is never validated, so no held-out target affects it.
    """

    network: SasRecConfig = SasRecConfig()
    optimizer: Optimizer = AdamW(5e-3, weight_decay=0.1, warmup=0.02)
    epochs: int = 12
    batch_size: int = 512
    """An upper limit: a small log gets smaller batches, so that an epoch has enough steps."""
    dropout: float = 0.3

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "batch_size")

    def create_recipe(self, example_count: int, seed: int) -> Recipe:
        return Recipe(
            generator=self.network,
            stages=(Stage(Phase((NextItem(),), self.optimizer)),),
            epochs=self.epochs,
            batch_size=min(self.batch_size, max(example_count // _MIN_COLLABORATIVE_STEPS, 1)),
            dropout=self.dropout,
            validation_users=0,
            seed=seed,
        )


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A training configuration. The defaults are those of `tiger.gin`.

    Raises:
        SodaError: If a field is invalid, or the fields contradict each other.
    """

    vectors: VectorConfig = VectorConfig()
    tokenizer: TokenizerConfig = RqVaeConfig()
    generator: BackboneConfig = GeneratorConfig()
    """The backbone."""
    pretraining: Pretraining = Pretraining()
    stages: tuple[Stage, ...] = (Stage(),)
    epochs: int | None = 50
    """Recommender epochs of all stages together. None derives them from the data."""
    batch_size: int | None = 256
    """Mean targets per step, over all devices. None derives it from the data."""
    dropout: float = 0.05
    beam: int = 30
    validate_every: int | None = 1
    """Epochs between validations. None derives it from their relative costs."""
    validation_users: int = 25_000
    """With more targets than this, training validates on a fixed sample. With 0 it does not
    validate, and keeps the last epoch."""
    initial_weights: str | None = None
    """A file from `soda-jax convert` for the T5 to start from."""
    seed: int = 0
    ids: str = "auto"
    """"learned" uses `tokenizer`; "random" and "lsh" use only its sizes. "auto" imports the
    dataset's IDs if it has any, and is "learned" otherwise."""
    collaborative: Collaborative = Collaborative()
    scorers: tuple[Scorer, ...] = ()
    """With any, the beam is widened and rescored, by weights that are fitted on validation."""
    microbatches: int = 1
    """A stage's steps accumulate their gradient over this many parts of the batch. In-batch
    negatives are then those of the part."""
    most_steps: int = 0
    """Above 0, a stage's epochs end after this many steps, each on a new sample of the log."""
    shrink_ids: bool = False
    """Treats the tokenizer's levels and codebook size as limits, and sizes both to the data."""
    mixer_width: int = 0
    """Hidden units of each fold's mixer, which combine the scorers' features nonlinearly."""
    refit_share: float = 0.0
    """Above 0, training refits by default, by continuing on all events for this share of its
    steps. At 0, a refit is on request, and starts from new weights."""
    mesh: Mapping[str, int] | None = dataclasses.field(default=None, compare=False)
    """Axis sizes, from gin's `MESH`. They change no result, so equality ignores them."""
    total_steps: int = dataclasses.field(default=0, metadata={"digest_omits": 0})
    """Above 0, and with `epochs=None`, the recommender steps of all stages together."""
    budget_minutes: float = dataclasses.field(default=0.0, metadata={"digest_omits": 0})
    """Above 0, the nominal time that limits the sizes and epochs derived from the data."""
    gin_text: str | None = dataclasses.field(default=None, init=False, compare=False, repr=False)
    """The gin bindings that the recipe was loaded from. `dataclasses.replace` drops them."""

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_components()
        self._check_id_checkpoints()

    def _check_fields(self) -> None:
        sizes = "epochs", "batch_size", "validate_every"
        require_positive(self, *(name for name in sizes if getattr(self, name) is not None))
        require_positive(self, "beam", "microbatches")
        require(
            isinstance(self.scorers, tuple)
            and all(isinstance(scorer, Scorer) for scorer in self.scorers)
            and len({type(scorer).__name__ for scorer in self.scorers}) == len(self.scorers),
            "Recipe.scorers takes each scorer once, in parentheses: (@Decoder(), @Repeats()).",
        )
        require_choice(self, "ids", "auto", "learned", "random", "lsh")
        for path, value in iterate_config_fields(self):
            if isinstance(value, TokenizerConfig | BackboneConfig):
                require(
                    is_config(value) and type(value).__hash__,
                    f"{path} is a {type(value).__name__}, which is not a frozen dataclass; "
                    "decorate it with @dataclasses.dataclass(frozen=True).",
                )
            if is_config(value):
                check_field_types(value, path)
            if isinstance(value, Loss):
                value.check_settings()
        require(self.dropout < 1, f"Recipe.dropout is {self.dropout}; set it below 1.")
        require(
            self.beam >= max(METRIC_CUTOFFS),
            f"Recipe.beam is {self.beam}; metrics need {max(METRIC_CUTOFFS)} or more.",
        )
        require(self.seed < 2**32, f"Recipe.seed is {self.seed}; set it below 2^32.")
        require(
            all(isinstance(stage, Stage) for stage in self.stages)
            and sum(stage.share for stage in self.stages) > 0,
            "Recipe.stages needs a Stage with a share above 0.",
        )

    def _check_components(self) -> None:
        tokenizer_phases = self.pretraining.phase, *(stage.tokenizer for stage in self.stages)
        require(
            not any(phase and isinstance(phase.optimizer, Muon) for phase in tokenizer_phases),
            "IDs come from a tokenizer's latest weights, not Muon's average; train it with AdamW.",
        )
        training_terms = [
            term
            for stage in self.active_stages
            for term in stage.recommender.active_losses
            if term.start < 1
        ]
        require(
            training_terms,
            "No loss trains the recommender; give one a weight above 0 and a start below 1.",
        )
        require(
            not any("item_head" in scorer.needs for scorer in self.scorers)
            or any("item_head" in term.needs for term in training_terms),
            "No loss trains the item head; add @ItemSoftmax() with a weight above 0, or take "
            "ItemHead out of Recipe.scorers.",
        )
        backbone_name, has_stock_tokenizer = type(self.generator).__name__, self.has_rq_vae_config
        require(
            self.initial_weights is None or isinstance(self.generator, GeneratorConfig),
            f"Recipe.initial_weights is for a T5, not for {backbone_name}; remove it.",
        )
        require(
            not self.budget_minutes or isinstance(self.generator, ContentDecoderConfig),
            f"Recipe.budget_minutes sizes the default backbone, not {backbone_name}; set EPOCHS "
            "instead.",
        )
        require(
            has_stock_tokenizer or self.ids in ("auto", "learned"),
            f"Recipe.ids={self.ids!r} would replace {type(self.tokenizer).__name__}; remove one.",
        )
        require(
            self.generator.uses_semantic_ids
            or (
                self.ids == "auto"
                and has_stock_tokenizer
                and not any(stage.tokenizer for stage in self.stages)
                and not self.needs & {"quantization", "soft_assignments", "codebooks"}
            ),
            f"{backbone_name} has no semantic IDs or tokenizer; remove the settings for them.",
        )

    def _check_id_checkpoints(self) -> None:
        config = self.pretraining
        if not config.earlier_id_epochs:
            return
        problem = f"Pretraining.id_checkpoints is {config.id_checkpoints}, but"
        require(
            self.trains_tokenizer and config.epochs,
            f"{problem} no tokenizer is pretrained; set it to 1, or use learned IDs and "
            "TOKENIZER_EPOCHS above 0.",
        )
        require(
            not self.alternates,
            f"{problem} Stage.tokenizer replaces the pretrained IDs; set it to 1, or add "
            "ablations/no_alternation.gin.",
        )
        first_epoch = config.earlier_id_epochs[0]
        require(
            first_epoch > 0,
            f"{problem} {config.epochs} pretraining epochs have fewer at id_checkpoint_every="
            f"{config.id_checkpoint_every}; lower either, or set TOKENIZER_EPOCHS above "
            f"{config.epochs - first_epoch}.",
        )

    @property
    def has_rq_vae_config(self) -> bool:
        return type(self.tokenizer) is RqVaeConfig

    @property
    def trains_tokenizer(self) -> bool:
        is_learned = self.ids in ("auto", "learned") and self.tokenizer.is_trainable
        return self.generator.uses_semantic_ids and is_learned

    @property
    def alternates(self) -> bool:
        return self.trains_tokenizer and any(stage.tokenizer for stage in self.stages)

    @property
    def active_stages(self) -> list[Stage]:
        if self.epochs is None:
            return [stage for stage in self.stages if stage.share]
        return [stage for stage, epochs in self.get_stage_epochs() if epochs]

    @property
    def active_phases(self) -> list[Phase]:
        """The phases that run."""
        phases = [stage.recommender for stage in self.active_stages]
        if self.trains_tokenizer:
            phases += [self.pretraining.phase] if self.pretraining.epochs else []
            phases += [stage.tokenizer for stage in self.active_stages if stage.tokenizer]
        return phases

    @property
    def needs(self) -> set[str]:
        """The union of `needs` over the scorers and the loss terms that are computed."""
        terms = [term for phase in self.active_phases for term in phase.active_losses]
        return {need for part in (*terms, *self.scorers) for need in part.needs}  # type: ignore[attr-defined]

    @property
    def uses_vectors(self) -> bool:
        return self.generator.uses_semantic_ids or "vectors" in self.needs

    def get_stage_epochs(self) -> list[tuple[Stage, int]]:
        """Split `epochs` by share. Earlier stages round down, but the first gets at least one."""
        assert self.epochs is not None
        shares = np.cumsum([stage.share for stage in self.stages])
        ends = np.round(shares / shares[-1] * self.epochs, 6).astype(int).clip(1)
        return list(zip(self.stages, np.diff(ends, prepend=0).tolist(), strict=True))

    def get_settings(self) -> dict[str, str]:
        """Return every setting by its path, to record and to compare."""
        return {path: format_setting(value) for path, value in iterate_config_fields(self)}
