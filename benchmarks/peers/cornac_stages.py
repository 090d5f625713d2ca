"""Cornac's data loading, tokenizers and SASRec. Its training loops are timed per epoch."""

import contextlib
import importlib
import itertools
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
lazy import pandas
lazy import torch
lazy from cornac.data import SequentialDataset
lazy from cornac.models.letter import recom_letter
lazy from cornac.models.letter.letter import LETTERRQVAE
lazy from cornac.models.sasrec import recom_sasrec
lazy from cornac.models.sasrec.sasrec import SASRecModel
lazy from cornac.models.tiger import recom_tiger, tiger


def patch_autocast(network: Any, precision: str) -> contextlib.AbstractContextManager[Any]:
    """Run the class `network` under autocast for "bfloat16", since cornac has only float32."""
    forward = network.forward

    def run_forward(*arguments: Any) -> Any:
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            return forward(*arguments).float()

    return mock.patch.object(network, "forward", run_forward)


def build_dataset(histories: list[list[int]], item_count: int) -> SequentialDataset:
    timestamps = itertools.count()
    events = [
        (user, item, next(timestamps)) for user, history in enumerate(histories) for item in history
    ]
    item_map = {item: item for item in range(item_count)}
    return SequentialDataset.build(events, "SIT", global_iid_map=item_map)


@contextlib.contextmanager
def _record_epoch_seconds(module: ModuleType) -> Iterator[list[float]]:
    """Replace the progress bar of `module` with a timer."""
    seconds: list[float] = []

    class EpochTimer:
        def __init__(self, start: int, stop: int, **_: Any):
            self.epochs = range(start, stop)

        def __iter__(self) -> Iterator[int]:
            for epoch in self.epochs:
                start_time = time.perf_counter()
                yield epoch
                seconds.append(time.perf_counter() - start_time)

        def set_postfix(self, **_: Any) -> None:
            pass

    with mock.patch.object(module, "trange", EpochTimer):
        yield seconds


def _get_tokenizer_options(
    layers: tuple[int, ...], level_count: int, epoch_count: int
) -> dict[str, Any]:
    return {
        "rqvae_hidden_dims": layers[:-1],
        "rqvae_latent_dim": layers[-1],
        "rqvae_num_levels": level_count,
        "rqvae_n_epochs": epoch_count,
    }


def _fit_tokenizer(
    model: Any, network: type, initializer_name: str, vectors: np.ndarray, precision: str
) -> None:
    """Initialize the codebooks from sampled latents, since k-means is not part of an epoch."""

    @torch.no_grad()
    def sample_codebooks(tokenizer: Any, features: Any) -> None:
        latents = tokenizer.encoder(features[: tokenizer.codebooks[..., 0].numel()])
        tokenizer.codebooks.copy_(latents.reshape(tokenizer.codebooks.shape))

    model.device_ = "cpu"
    with (
        patch_autocast(torch.nn.Sequential, precision),
        mock.patch.object(network, initializer_name, sample_codebooks),
    ):
        model._fit_rqvae(torch, torch.as_tensor(vectors))


def time_rq_vae(
    precision: str, vectors: np.ndarray, layers: tuple[int, ...], epoch_count: int
) -> list[float]:
    model = recom_tiger.TIGER(**_get_tokenizer_options(layers, 3, epoch_count))
    with _record_epoch_seconds(recom_tiger) as seconds:
        _fit_tokenizer(model, tiger.RQVAE, "kmeans_init_codebooks", vectors, precision)
    return seconds


def time_letter(
    precision: str, vectors: np.ndarray, layers: tuple[int, ...], epoch_count: int
) -> list[float]:
    embeddings = np.random.default_rng(0).normal(0, 0.2, (len(vectors), layers[-1]))
    # The default of 10 clustering processes is slower on a few cores.
    options = _get_tokenizer_options(layers, 4, epoch_count)
    model = recom_letter.LETTER(rqvae_kmeans_jobs=1, **options)
    model._get_cf_embeddings = lambda: embeddings.astype(np.float32)
    with _record_epoch_seconds(recom_letter) as seconds:
        _fit_tokenizer(model, LETTERRQVAE, "initialize_codebooks", vectors, precision)
    return seconds


def time_sasrec(
    precision: str, histories: list[list[int]], item_count: int, **sizes: int
) -> list[float]:
    """Time one epoch with cornac's sampled softmax, which is cheaper than our full softmax."""
    dataset = build_dataset(histories, item_count)
    with _record_epoch_seconds(recom_sasrec) as seconds, patch_autocast(SASRecModel, precision):
        recom_sasrec.SASRec(n_epochs=1, seed=0, **sizes).fit(dataset)
    return seconds


def import_libraries() -> None:
    """Import the libraries now, so that no stage's time includes that."""
    for name in ("pandas", "torch", "cornac.models.tiger.tiger"):
        importlib.import_module(name)


def read_log(path: str) -> None:
    """Convert a CSV file to the dataset that cornac's models take."""
    rows = pandas.read_csv(path, dtype={"user": str, "item": str})
    rows = rows.sort_values("time", kind="stable")
    SequentialDataset.build(list(rows.itertuples(index=False, name=None)), "SIT")


def run_residual_kmeans(vectors_path: str, level_count: int, codebook_size: int) -> None:
    model = recom_tiger.TIGER(
        tokenizer="rkmeans", rqvae_num_levels=level_count, rqvae_codebook_size=codebook_size
    )
    model._build_semantic_ids(model._tokenize(torch, torch.as_tensor(np.load(vectors_path))))
