"""Reader for externally generated semantic IDs."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from soda_jax.data.readers.dialects import read_keyed_json
from soda_jax.data.readers.files import open_file
from soda_jax.data.readers.tables import FLOAT_ID_PATTERN
from soda_jax.data.strings import read_table
from soda_jax.errors import SodaError, get_first_line, require

_MAX_CODEBOOK_SIZE = 2**16
_CODE_PATTERN = re.compile(r"<[a-z]+_(\d+)>|(\d+)", re.IGNORECASE)
_JSON_EXAMPLE = '{"item": ["<a_12>", "<b_7>"]} or {"item": [12, 7]}'


def _read_records(path: Path) -> dict[str, Any] | None:
    with contextlib.ExitStack() as stack:
        source = open_file(path, stack)
        if path.suffix.lower() != ".parquet":
            return read_keyed_json(source, list)
    try:
        table = read_table(path).to_pydict()
        records = {
            str(item): list(codes)
            for item, codes in zip(table["id"], table["semantic_id"], strict=True)
        }
    except (pa.ArrowException, KeyError, TypeError) as error:
        raise SodaError(
            f"{path} has no readable id and semantic_id columns ({get_first_line(error)}); "
            "write it with `soda-jax tokenize`."
        ) from error
    require(
        len(records) == len(table["id"]), f"{path} lists an item twice; remove the duplicate row."
    )
    return records


def _parse_code(path: Path, item_id: str, token: Any) -> int:
    match = _CODE_PATTERN.fullmatch(str(token).strip())
    if not match or int(match[1] or match[2]) >= _MAX_CODEBOOK_SIZE:
        raise SodaError(
            f"{path} has the invalid code {token!r} for {item_id!r}; "
            f"use integers from 0 to {_MAX_CODEBOOK_SIZE - 1:,}, as in {_JSON_EXAMPLE}."
        )
    return int(match[1] or match[2])


def read_ids(path: Path, item_ids: Sequence[str]) -> Int[np.ndarray, "item level"]:
    """Read the codes of `item_ids` from a LETTER index file or from the output of `tokenize`."""
    item_ids, records = list(item_ids), _read_records(path)
    if not records:
        raise SodaError(
            f"{path} is not a .json file like {_JSON_EXAMPLE}; convert `ids` to that format."
        )
    records = {
        re.sub(FLOAT_ID_PATTERN, r"\1", item.strip()): codes for item, codes in records.items()
    }
    missing_ids = [item for item in item_ids if item not in records]
    if missing_ids:
        raise SodaError(
            f"{path} has no ID for {len(missing_ids):,} of the {len(item_ids):,} items, "
            f"such as {missing_ids[0]!r}; add an ID for every item."
        )
    level_count = len(records[item_ids[0]])
    for item in item_ids:
        require(
            len(records[item]) == level_count > 0,
            f"{path} has {len(records[item])} codes for {item!r} and {level_count} for "
            f"{item_ids[0]!r}; use the same nonzero length for every ID.",
        )
    codes = [[_parse_code(path, item, token) for token in records[item]] for item in item_ids]
    return np.array(codes, np.int32)
