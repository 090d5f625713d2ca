"""TIGER on Hugging Face's T5, configured as the public reproductions are."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from harness.subprocesses import open_subprocess
lazy import jax
lazy import torch
lazy import transformers

lazy from soda_jax.config.recipe import Recipe
lazy from soda_jax.data.sequences import Sequences

PRECISIONS = "float32", "bfloat16 autocast", "bfloat16"
_WARM_UP_STEP_COUNT = 3


class Execution(NamedTuple):
    """How PyTorch runs the peer. The default is eager."""

    compile_mode: str | None = None
    """The `mode` of `torch.compile` for the forward and backward passes of training."""
    captures_step: bool = False
    """Whether a training step, with its update, is replayed as one CUDA graph."""
    attention: str = "sdpa"


def _capture_step(run_step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Return a replay of `run_step`, as in "Whole-network capture" of PyTorch's CUDA notes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Compiles, and allocates the optimizer's state.
        for _ in range(_WARM_UP_STEP_COUNT):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        loss = run_step()

    def replay_step() -> torch.Tensor:
        graph.replay()
        return loss

    return replay_step


class T5Peer:
    def __init__(
        self,
        config: Any,
        ids: np.ndarray,
        codebook_size: int,
        device: str,
        execution: Execution,
        precision: str,
    ):
        """`config` is a `GeneratorConfig`."""
        t5, id_length = config.t5, ids.shape[1]
        self._tokens = torch.as_tensor(ids + 1 + codebook_size * np.arange(id_length))
        self._max_history, self._uses_autocast = config.max_history, "autocast" in precision
        self._device, self._execution = device, execution
        t5_config = transformers.T5Config(
            vocab_size=1 + id_length * codebook_size,
            d_model=t5.width,
            d_kv=t5.head_dim,
            d_ff=t5.mlp_dim,
            num_heads=t5.heads,
            num_layers=t5.encoder_layers,
            num_decoder_layers=t5.decoder_layers,
            dropout_rate=0.1,
            decoder_start_token_id=0,
            eos_token_id=0,
            attn_implementation=execution.attention,
        )
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self._model = transformers.T5ForConditionalGeneration(t5_config).to(self._device, dtype)
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(),
            fused=device == "cuda" or None,
            capturable=execution.captures_step,
        )
        self._forward: Callable[..., Any] = self._model
        if execution.compile_mode:
            self._forward = torch.compile(self._model, mode=execution.compile_mode, dynamic=False)
        # The attribute keeps the batch alive, since a CUDA graph holds only its addresses.
        self._batch: dict[str, torch.Tensor] = {}
        self._run_step: Callable[[], torch.Tensor] | None = None

    def _enter_autocast(self) -> Any:
        return torch.autocast(self._device, torch.bfloat16, enabled=self._uses_autocast)

    def _build_inputs(self, histories: Sequences) -> dict[str, torch.Tensor]:
        latest = histories.take_latest(self._max_history)
        slot_mask = np.arange(self._max_history) < latest.lengths[:, None]
        tokens = torch.zeros((*slot_mask.shape, self._tokens.shape[1]), dtype=torch.long)
        tokens[slot_mask] = self._tokens[latest.flatten_events()[1]]
        tokens = tokens.flatten(1).to(self._device)
        return {"input_ids": tokens, "attention_mask": tokens > 0}

    def _build_batch(self, histories: Sequences, targets: np.ndarray) -> dict[str, torch.Tensor]:
        # transformers uses a 4D mask as given. It would otherwise build one only during capture,
        # which would then select attention kernels that the warm-up has not loaded.
        id_length, dtype = self._tokens.shape[1], self._model.dtype
        causal_mask = torch.full((1, 1, id_length, id_length), -1e4, dtype=dtype).triu(1)
        return self._build_inputs(histories) | {
            "labels": self._tokens[targets].to(self._device),
            "decoder_attention_mask": causal_mask.to(self._device),
        }

    def _train_on_batch(self) -> torch.Tensor:
        self._optimizer.zero_grad()  # Sets gradients to None, so a capture allocates its own.
        if self._execution.compile_mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        with self._enter_autocast():
            loss = self._forward(**self._batch, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def run_steps(self, histories: Sequences, targets: np.ndarray, step_count: int = 1) -> float:
        """Repeat the first call's batch, so that the peer's time includes no data loader."""
        self._model.train()
        if self._run_step is None:
            self._batch, run_step = self._build_batch(histories, targets), self._train_on_batch
            self._run_step = _capture_step(run_step) if self._execution.captures_step else run_step
        for _ in range(step_count):
            loss = self._run_step()
        return loss.item()  # Waits for every queued step.

    def generate_ids(self, histories: Sequences, beam: int) -> np.ndarray:
        """Search without constraints, so that the peer's time includes no prefix callback."""
        self._model.eval()
        id_length = self._tokens.shape[1]
        with torch.inference_mode(), self._enter_autocast():
            tokens = self._model.generate(
                **self._build_inputs(histories),
                num_beams=beam,
                num_return_sequences=beam,
                min_new_tokens=id_length,
                max_new_tokens=id_length,
            )
        return tokens.cpu().numpy()


# Filled only in the peer's process.
_peers_by_precision: dict[str, T5Peer] = {}


def _call_method(
    model: tuple[Any, ...], precision: str, method: Callable[..., Any], *arguments: Any
) -> None:
    if precision not in _peers_by_precision:
        _peers_by_precision[precision] = T5Peer(*model, precision)
    method(_peers_by_precision[precision], *arguments)


@contextlib.contextmanager
def open_t5_peer(
    recipe: Recipe,
    ids: np.ndarray,
    initializer: Callable[[], None] | None = None,
    execution: Execution = Execution(),
) -> Iterator[Callable[..., None]]:
    """Yield a function of a precision, a method of `T5Peer` and that method's arguments."""
    # A PyTorch build without CUDA then fails, instead of being timed on the CPU beside a GPU.
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    model = recipe.generator, ids, recipe.tokenizer.codebook_size, device, execution
    with open_subprocess(initializer) as call_remotely:
        yield lambda *arguments: call_remotely(_call_method, model, *arguments)
