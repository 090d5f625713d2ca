"""Conversion of a file to its uncompressed bytes, in UTF-8 if it is text, within size limits."""

import codecs
import contextlib
import dataclasses
import io
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO

import fsspec.compression
import fsspec.utils
import pyarrow as pa
from bs4 import UnicodeDammit

from soda_jax.errors import SodaError, get_first_line, require

logger = logging.getLogger(__name__)

ARROW_SUFFIXES = ".feather", ".arrow", ".ipc"
JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
MAX_LINE_BYTES = 2_000_000
_MAX_EXPANSION_RATIO = 100
_MIN_EXPANSION_LIMIT_BYTES = 32_000_000
_BINARY_SUFFIXES = ".parquet", ".zip", *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_BLOCK_BYTES = 2**20  # Below `MAX_LINE_BYTES`, so a longer line always spans blocks.


@dataclasses.dataclass(frozen=True)
class Source:
    """A file or an in-memory table, and the name that messages use for it."""

    name: str
    content: Path | pa.Table | None = None
    """The uncompressed file, in UTF-8 if it is text; None if there are `parts`."""
    suffix: str = ""
    """The lowercase extension of the uncompressed file."""
    parts: tuple[tuple[Path, dict[str, str]], ...] = ()
    """The files of a directory or a glob, each with the `name=value` directories above it."""

    def __str__(self) -> str:
        return self.name

    @property
    def is_text(self) -> bool:
        return isinstance(self.content, Path) and self.suffix not in _BINARY_SUFFIXES

    @property
    def path(self) -> Path:
        assert isinstance(self.content, Path)
        return self.content

    def open_bytes(self) -> IO[bytes]:
        file = self.path.open("rb")
        file.seek(0)  # On macOS, every handle of /dev/fd/N shares one offset.
        return file

    @contextlib.contextmanager
    def open_text(self, encoding: str = "utf-8-sig") -> Iterator[IO[str]]:
        try:
            with io.TextIOWrapper(self.open_bytes(), encoding) as file:
                yield file
        except UnicodeError as error:
            raise SodaError(
                f"{self} is truncated or mixes {encoding.removesuffix('-sig')} with another "
                "encoding; save it again as UTF-8."
            ) from error


def write_temporary_file(blocks: Iterable[bytes], stack: contextlib.ExitStack) -> Path:
    """Return a path that is valid until `stack` closes. No signal can leave the file behind."""
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.writelines(blocks)
    file.seek(0)
    return Path("/dev/fd", str(file.fileno()))


def check_expansion(name: str, compressed_bytes: int, uncompressed_bytes: int) -> None:
    max_bytes = max(_MAX_EXPANSION_RATIO * compressed_bytes, _MIN_EXPANSION_LIMIT_BYTES)
    require(
        uncompressed_bytes <= max_bytes,
        f"{name} expands to more than {max_bytes:,} bytes, over {_MAX_EXPANSION_RATIO} times its "
        "size; if that is expected, provide it uncompressed.",
    )


def decompress_blocks(name: str, file: IO[bytes], compressed_bytes: int) -> Iterator[bytes]:
    """Yield the bytes of a decompressing file object, up to the expansion limit."""
    byte_count = 0
    while True:
        try:
            block = file.read(_BLOCK_BYTES)
        except Exception as error:  # Every codec has its own error classes.
            raise SodaError(
                f"{name} is truncated or corrupt ({get_first_line(error)}); "
                "delete it and download it again."
            ) from error
        if not block:
            return
        check_expansion(name, compressed_bytes, byte_count := byte_count + len(block))
        yield block


def _convert_to_utf8(source: Source, stack: contextlib.ExitStack) -> Source:
    with source.open_bytes() as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(MAX_LINE_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii()), b" ")
    # The padding completes a UTF-16 code unit; the slice drops a character that the limit split.
    sample = sample[: sample.rfind(b"\n") + 1] if len(sample) > MAX_LINE_BYTES else sample
    padded_sample = sample + b" " * (len(sample) % 2)
    encoding = UnicodeDammit(padded_sample, user_encodings=_ENCODINGS).original_encoding or "utf-8"
    if encoding == "utf-8" and not sample.startswith(codecs.BOM_UTF8):
        return source
    if not encoding.startswith("utf"):
        logger.info(f"{source} is not UTF-8, and was read as {encoding}.")
    with source.open_text(encoding) as text:
        texts = iter(lambda: text.read(_BLOCK_BYTES), "")
        path = write_temporary_file((x.replace("\ufeff", "").encode() for x in texts), stack)
    return dataclasses.replace(source, content=path)


def _check_line_lengths(source: Source) -> None:
    line_bytes = 0
    with source.open_bytes() as file:
        while block := file.read(_BLOCK_BYTES):
            line_end = re.search(rb"[\r\n]", block)
            line_bytes += line_end.start() if line_end else len(block)
            require(
                line_bytes < MAX_LINE_BYTES,
                f"{source} has a line that reaches the limit of {MAX_LINE_BYTES:,} bytes; "
                "shorten it, or export the table as Parquet.",
            )
            if line_end:
                line_bytes = len(block) - 1 - max(block.rfind(b"\n"), block.rfind(b"\r"))


def open_file(
    path: Path,
    stack: contextlib.ExitStack,
    name: str | None = None,
    compressed_bytes: int | None = None,
) -> Source:
    """Return the file at `path`, decompressed and decoded into files that `stack` closes.

    For an extracted file, `name` ends with its file name and `compressed_bytes` is the archive's.
    """
    name = name or str(path)
    require(path.is_file(), f"{name} is not a file; check the path.")
    file_name = PurePath(name.lower())
    compression = fsspec.utils.infer_compression(file_name.name)
    if compression not in (None, "zip"):
        with path.open("rb") as raw, fsspec.compression.compr[compression](raw, mode="rb") as file:
            blocks = decompress_blocks(name, file, compressed_bytes or path.stat().st_size)
            path, file_name = write_temporary_file(blocks, stack), PurePath(file_name.stem)
    require(path.stat().st_size, f"{name} is empty; export it again.")
    source = Source(name, path, file_name.suffix)
    if source.is_text:
        source = _convert_to_utf8(source, stack)
        if source.suffix not in JSON_SUFFIXES:  # A JSON document is often a single line.
            _check_line_lengths(source)
    return source
