"""The settings that choose and preprocess item vectors."""

import dataclasses

from soda_jax.errors import require_choice, require_positive
from soda_jax.runtime.precision import check_precision


@dataclasses.dataclass(frozen=True)
class VectorConfig:
    text_encoder: str | None = None
    """A hub name, optionally as `name@revision`, or a directory. None uses the dataset's vectors,
    or else Sentence-T5 base."""
    text_precision: str = "auto"
    dim: int = 64
    """The maximum number of principal components."""
    whitening: float = 0.5
    """0 keeps the components' variances; 1 makes them equal."""
    source: str = "auto"
    """Either "content", the dataset's vectors or text; "collaborative", SASRec's item embeddings;
    or "cooccurrence". "auto" is the first of these that suits the dataset."""
    without_content: str = "auto"
    """What "auto" selects for items without content: "collaborative" or "cooccurrence"."""
    smoothing: int = 0
    """Rounds of averaging each vector with those of the items that co-occur with it in training."""
    raw: bool = dataclasses.field(default=False, metadata={"digest_omits": False})
    """Skips centring, PCA and whitening. `dim` then sizes only co-occurrence vectors."""

    def __post_init__(self) -> None:
        require_positive(self, "dim")
        require_choice(self, "source", "auto", "content", "collaborative", "cooccurrence")
        require_choice(self, "without_content", "auto", "collaborative", "cooccurrence")
        check_precision(self.text_precision)

    @property
    def allows_content(self) -> bool:
        return self.source in ("auto", "content")
