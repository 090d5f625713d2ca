"""Compiles every search that a server's requests can need, before the first one arrives."""

import itertools
from collections.abc import Sequence

from soda_jax.data.sequences import Sequences
from soda_jax.inference.ranker import WIDE_BEAM
from soda_jax.kernels.gumbel import create_sampling
from soda_jax.retrieval.buckets import SERVING_BATCH_SIZES, SMALL_LIST_SIZE, ServingBucketPolicy
from soda_jax.retrieval.searcher import Searcher


def compile_searches(searchers: Sequence[Searcher], beam: int) -> None:
    """Give `searchers`, as in `Recommender.searchers`, a server's shapes, and run each shape.

    Restrictions are masks of fixed shapes, and explanations repeat these searches.
    """
    for searcher in searchers:
        if not isinstance(searcher.bucket_policy, ServingBucketPolicy):
            searcher.bucket_policy = ServingBucketPolicy(searcher.bucket_policy.max_history, beam)
        for batch_size in SERVING_BATCH_SIZES:
            searcher.search(Sequences.from_lists([[0]] * batch_size, [""] * batch_size), beam)
    # The search over added items excludes nothing, samples nothing and has one width.
    history = Sequences.from_lists([[0] * (SMALL_LIST_SIZE + 1)], [""])
    for width, temperature in itertools.product((beam, max(beam, WIDE_BEAM)), (0, 1)):
        searchers[0].search(history, width, history, sampling=create_sampling(temperature, 0))
