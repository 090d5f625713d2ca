"""Times text embedding beside sentence-transformers, and compares the vectors."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from harness.flops import measure_cost
from harness.machine import select_native_precisions
from harness.subprocesses import open_subprocess
from harness.timing import print_rates, time_interleaved
from peers.sentence_encoder import embed_texts

import soda_jax
from soda_jax.embeddings.content import DEFAULT_TEXT_ENCODER
from soda_jax.embeddings.sentence_t5 import embed_with_sentence_t5
from soda_jax.embeddings.text import resolve_text_encoder
from soda_jax.runtime.mesh import Mesh

TEXT_COUNT, COMPARED_TEXT_COUNT = 1024, 64


def compare_text_embedding(all_texts: Sequence[str], peak_flops: float) -> None:
    indices = np.random.default_rng(0).permutation(len(all_texts))[:TEXT_COUNT]
    texts, mesh = [all_texts[index] for index in indices.tolist()], Mesh.create({"data": 1})
    directory = resolve_text_encoder(DEFAULT_TEXT_ENCODER).fetch_files(
        "*.json", "*model.safetensors"
    )
    model, (precision,) = str(directory), select_native_precisions("bfloat16")
    embed_ours = partial(embed_with_sentence_t5, directory, precision="auto", mesh=mesh)
    with open_subprocess() as call_peer, open_subprocess(soda_jax.tune_allocator) as call_tuned:
        embed_peer = partial(call_peer, embed_texts, model)
        embed_tuned = partial(call_tuned, embed_texts, model)
        embedders: dict[str, Callable[[list[str]], np.ndarray]] = {
            f"peer, {precision}": partial(embed_peer, precision=precision),
            f"our allocator on peer, {precision}": partial(embed_tuned, precision=precision),
        }
        reference = embed_peer(texts[:COMPARED_TEXT_COUNT], "float32")
        vectors = {name: embed(texts[:COMPARED_TEXT_COUNT]) for name, embed in embedders.items()}
        with measure_cost() as cost:
            vectors["ours"] = embed_ours(texts)

        embedders |= {"ours": embed_ours, "peer, float32": partial(embed_peer, precision="float32")}
        counts = dict.fromkeys(embedders, len(texts))
        if precision != "float32":  # Only a reference then, and several times slower.
            counts["peer, float32"] //= 4
        jobs = {name: partial(embed, texts[: counts[name]]) for name, embed in embedders.items()}
        seconds = time_interleaved(jobs, round_count=1, warm_up=False)
    rates = {name: counts[name] / seconds[name][0] for name in jobs}
    print_rates("Texts/s, including loading the model", rates)
    print(f"  Ours reaches {cost.flop_count / seconds['ours'][0] / peak_flops:.0%} of the peak.")
    cosines = (f"{name} {_compute_min_cosine(vectors[name], reference):.6f}" for name in vectors)
    print(f"  Minimum cosine to the peer in float32: {'; '.join(cosines)}")


def _compute_min_cosine(vectors: np.ndarray, unit_reference: np.ndarray) -> float:
    vectors = vectors[: len(unit_reference)]
    return float(np.min(np.sum(vectors * unit_reference, axis=1) / np.linalg.norm(vectors, axis=1)))
