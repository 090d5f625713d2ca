"""Results that several runs have in common, computed by the first run that needs them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from soda_jax.config.digest import compute_digest
from soda_jax.io.arrays import load_arrays, save_arrays
from soda_jax.runtime.cluster import is_leader
from soda_jax.training.trials import wait_for_lock


@dataclasses.dataclass(frozen=True)
class StageCache:
    directory: Path
    data_fingerprint: str

    @contextlib.contextmanager
    def lock_entry(self, kind: str, settings: Any) -> Iterator[Path]:
        """Yield the path for a result with these settings, once no other process holds it."""
        path = self.directory / f"{kind}-{compute_digest(self.data_fingerprint, settings)}"
        with wait_for_lock(path.with_suffix(".lock")) if is_leader() else contextlib.nullcontext():
            yield path

    def get_or_compute(
        self, kind: str, settings: Any, compute_arrays: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        with self.lock_entry(kind, settings) as entry:
            path = entry.with_suffix(".safetensors")
            if not path.exists():
                save_arrays(path, compute_arrays())
            return load_arrays(path)
