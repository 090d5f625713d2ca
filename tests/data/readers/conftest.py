"""Fixtures for the reader tests."""

import gzip

import pytest


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a file in `tmp_path`, compressed if its name ends in `.gz`."""

    def write_content(name, content):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write_content
