"""Tests of the local mirror of a bucket."""

from unittest import mock

import fsspec
import pytest

from soda_jax import SodaError
from soda_jax.io.object_store import Mirror


@pytest.fixture
def objects(monkeypatch, tmp_path):
    """Return the contents, by key, of a mock bucket whose listing has the form of gcsfs's."""
    objects = {}

    def list_objects(root, detail):
        return {
            key: {"type": "file", "size": len(content), "generation": str(hash(content))}
            for key, content in objects.items()
        }

    def download_object(key, path):
        tmp_path.joinpath(path).write_text(objects[key])

    filesystem = mock.Mock(find=list_objects, get_file=download_object)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: (filesystem, "bucket/run"))
    monkeypatch.setenv("SODA_JAX_CACHE", str(tmp_path))
    return objects


@pytest.mark.parametrize("placeholder", ["", "/", "/vectors", "/vectors/", "/empty/"])
def test_pull_ignores_directory_placeholder(objects, placeholder):
    objects |= {f"bucket/run{placeholder}": "", "bucket/run/vectors/a.npy": "content"}
    directory = Mirror("gs://bucket/run").pull()
    assert sorted(directory.rglob("*")) == [directory / "vectors", directory / "vectors/a.npy"]
    assert (directory / "vectors/a.npy").read_text() == "content"


def test_pull_downloads_only_changed_objects(objects):
    objects |= {"bucket/run/changed": "old", "bucket/run/unchanged": "old"}
    directory = Mirror("gs://bucket/run").pull()
    inode = (directory / "unchanged").stat().st_ino
    objects["bucket/run/changed"] = "new"
    Mirror("gs://bucket/run").pull()
    assert (directory / "changed").read_text() == "new"
    assert (directory / "unchanged").stat().st_ino == inode


def test_pull_rejects_url_of_file(tmp_path):
    (tmp_path / "file").write_text("content")
    with pytest.raises(SodaError, match="is a file"):
        Mirror(f"file://{tmp_path}/file").pull()
