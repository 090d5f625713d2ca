"""The settings of the decoder-only backbone."""

import dataclasses
from typing import ClassVar

from flax import nnx

from soda_jax.errors import require_positive
from soda_jax.models.backbone import BackboneConfig
from soda_jax.models.catalogue import CatalogueSizes
from soda_jax.models.content_decoder import ContentDecoder
from soda_jax.models.item_dropout import check_item_dropout
from soda_jax.runtime.precision import check_precision


@dataclasses.dataclass(frozen=True)
class ContentDecoderConfig(BackboneConfig):
    """`Recipe.budget_minutes` and the data determine the sizes that are 0."""

    max_history: int = 0
    layers: int = 0
    width: int = 128
    heads: int = 2
    head_dim: int = 32
    mlp_dim: int = 256
    item_embeddings: int = 32768
    """The number of most frequent items that get an embedding in addition to their vector."""
    item_dropout: float | None = None
    """Of the input tokens, and of item embeddings in the item head. None derives it from the
    training examples per item."""
    elapsed_time: bool = True
    """Embeds the time between events and biases attention by their age, in a log with times."""
    projection_layers: tuple[int, ...] = ()
    """Hidden widths of the head that maps a pooled history to the tokenizer's latent space."""
    precision: str = "auto"

    one_pass = True
    scores_by_content: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "width", "heads", "head_dim", "mlp_dim", "item_embeddings")
        check_item_dropout(self)
        check_precision(self.precision)

    def build(self, sizes: CatalogueSizes, rngs: nnx.Rngs) -> ContentDecoder:
        require_positive(self, "max_history", "layers")
        return ContentDecoder(self, sizes, rngs)
