"""Tests of the warning about checkpoints that a bucket retains."""

from unittest import mock

import fsspec
import jax.numpy as jnp
import pytest

from soda_jax.io.object_store import Mirror
from soda_jax.runs.directory import RunDirectory
from soda_jax.training import checkpoints


@pytest.mark.parametrize(
    ("bucket_info", "expected_days"),
    [
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, [7]),
        ({"softDeletePolicy": {"retentionDurationSeconds": "0"}}, []),
        (PermissionError("storage.buckets.get"), []),
    ],
    ids=["enabled", "disabled", "unreadable"],
)
def test_save_checkpoint_warns_once_about_soft_delete(monkeypatch, bucket_info, expected_days):
    filesystem = mock.Mock(info=mock.Mock(side_effect=[bucket_info]))
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: (filesystem, "bucket/run"))
    monkeypatch.setattr(checkpoints.ocp, "CheckpointManager", mock.MagicMock())
    monkeypatch.setattr(RunDirectory, "upload_changes", lambda _: None)
    monkeypatch.setattr(checkpoints, "_logger", logger := mock.Mock())
    monkeypatch.setattr(checkpoints, "_SOFT_DELETE_WARNING_BYTES", 100)
    mirror = Mirror("gs://bucket/run")
    checkpointer = checkpoints.Checkpointer(RunDirectory(mirror.path, mirror))
    request_counts = []
    for _ in range(4):
        checkpointer.save_checkpoint(checkpoints.TrainingProgress(), {"a": jnp.zeros(10)})
        request_counts.append(filesystem.info.call_count)
    assert request_counts == [0, 0, 1, 1]
    filesystem.info.assert_called_with("bucket")
    assert [call.args[-1] for call in logger.warning.mock_calls] == expected_days
