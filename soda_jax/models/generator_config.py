"""The settings of the two T5 backbones."""

import dataclasses

from flax import nnx

from soda_jax.errors import require, require_positive
from soda_jax.layers.t5 import T5Config
from soda_jax.models.backbone import Backbone, BackboneConfig
from soda_jax.models.catalogue import CatalogueSizes
from soda_jax.models.item_dropout import check_item_dropout
from soda_jax.models.one_pass_t5 import OnePassT5
from soda_jax.models.published_t5 import PublishedT5


@dataclasses.dataclass(frozen=True)
class GeneratorConfig(BackboneConfig):
    t5: T5Config = T5Config()
    max_history: int = 20
    one_pass: bool = False
    """One token per item under a causal mask, so that every position of a sequence is a target."""
    item_vectors: bool = False
    """Adds a projection of each history item's vector to its tokens."""
    user_buckets: int = 0
    """Hashed user tokens; TIGER has 2,000."""
    shared_dropout: bool = True
    """T5X's masks, shared along each history and each target, instead of elementwise ones."""
    projection_layers: tuple[int, ...] = ()
    """Hidden widths of the head that maps a pooled history to the tokenizer's latent space."""
    item_embeddings: int = 0
    """The number of most frequent items that get an item embedding in addition to their codes'."""
    item_dropout: float = 0.0
    """Additional dropout, of the encoder's inputs and of item embeddings in the item head."""
    pointer: bool = False
    """Lets the decoder learn to favour, or avoid, the IDs in the history."""
    elapsed_time: bool = False
    """Embeds the time between events, and from the latest to the request, in a log with times."""
    id_sets: int = dataclasses.field(default=1, metadata={"digest_omits": 1})
    """The number of IDs that the tokenizer gives an item, each of which is decoded separately."""

    def __post_init__(self) -> None:
        require_positive(self, "max_history", "id_sets")
        check_item_dropout(self)

    @property
    def precision(self) -> str:  # type: ignore[override]
        return self.t5.precision

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> Backbone:
        require(
            sizes.id_length % self.id_sets == 0,
            f"IDs of {sizes.id_length} codes do not split into GeneratorConfig.id_sets="
            f"{self.id_sets}; use a ProductQuantizerConfig with groups={self.id_sets}.",
        )
        return (OnePassT5 if self.one_pass else PublishedT5)(self, sizes, rngs)
