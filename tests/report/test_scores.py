"""Tests of the report's summaries and samples, on targets that are baskets."""

import numpy as np
import pytest

from soda_jax.data.dataset import Dataset
from soda_jax.data.protocols import split_dataset
from soda_jax.data.sequences import Sequences
from soda_jax.data.strings import Strings
from soda_jax.report import scores
from soda_jax.report.samples import sample_users
from soda_jax.runs.item_tables import RunItems


def test_summarize_scores_averages_groups_within_users():
    """User 0 has the targets {0, 1} and {0, 2}, and user 1 has {1, 2}. Only item 0 is ranked."""
    events, times = np.array([0, 0, 1, 0, 2, 1, 1, 2], np.int32), np.array([0, 5, 5, 6, 6, 0, 5, 5])
    ids = list("abcd")
    dataset = Dataset(
        ids, ids, ids, ["u", "v"], np.array([5, 3]), events, event_columns={"time": times}
    )
    dataset = split_dataset(dataset, "time", (1, 2))
    held_out = scores.sample_held_out_set(dataset, "test")
    metrics = scores.score_ranker(held_out, np.zeros((3, 1), int), np.array([1, 1, 0, 0]))
    summary = scores.summarize_scores(dataset, "test", [{False: metrics, True: metrics}])
    table = summary.seen_ranked
    assert (summary.protocol, summary.target_count, summary.user_count) == ("time", 3, 2)
    assert summary.repeat_fraction == 3 / 6
    assert table.metrics[0]["recall@10"].mean == (0.5 + 0) / 2
    assert table.metrics[0]["coverage@10"].mean == 1 / 4
    for groups, expected in (
        (table.by_popularity, (["0", "1"], [2, 2], [0, ((0.5 + 1) / 2 + 0) / 2])),
        (table.by_history, (["1", "3"], [2, 1], [(0.5 + 0) / 2, 0.5])),
    ):
        assert groups[:2] == expected[:2]
        assert [recall.mean for recall in groups.recalls[0]] == pytest.approx(expected[2])


def test_sample_users_lists_hits_of_basket_first():
    names = Strings(list("abcdefghij"))
    histories, targets = (Sequences.from_lists([items], "u") for items in ([0], range(1, 9)))
    (sample,) = sample_users(
        RunItems(names, names, None), histories, targets, np.array([[8, 9, 3]])
    )
    assert (sample.targets, sample.target_count, sample.hit_ranks) == (list("idbce"), 8, [1, 3])


def test_sample_users_draws_from_all_users():
    names, items = Strings([str(item) for item in range(1000)]), np.arange(1000)
    histories = Sequences.from_lists(items[:, None].tolist(), names)
    samples = sample_users(RunItems(names, names, None), histories, histories, items[:, None])
    assert len({sample.targets[0] for sample in samples}) == 6
    assert max(int(sample.targets[0]) for sample in samples) > 500
    for sample in samples:
        assert (sample.history, sample.hit_ranks) == (sample.targets, [1])
