"""Conversion of Excel and OpenDocument workbooks to delimited text."""

import csv
import io
import logging
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import python_calamine

from soda_jax.data.readers.delimited import MAX_LEADING_ROW_COUNT, KeyPredicate
from soda_jax.data.readers.files import Source, check_expansion, write_temporary_file
from soda_jax.errors import SodaError, get_first_line, require

logger = logging.getLogger(__name__)


def _read_sheets(source: Source) -> dict[str, list[list[Any]]]:
    try:
        with source.open_bytes() as file:
            if zipfile.is_zipfile(file):
                member_bytes = sum(member.file_size for member in zipfile.ZipFile(file).filelist)
                check_expansion(source.name, file.seek(0, io.SEEK_END), member_bytes)
            file.seek(0)
            workbook = python_calamine.load_workbook(file)
        return {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
            for name in workbook.sheet_names
        }
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise SodaError(
            f"{source} is not a readable workbook ({get_first_line(error)}); save it again "
            "without a password, or as CSV."
        ) from error


def _format_cell(cell: Any) -> Any:
    """Drop the fraction of a whole number, unless it is too long for a cell to hold exactly."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell) if abs(cell) < 1e15 else f"{cell:.14E}"
    return cell


def convert_workbook(source: Source, key_tests: Sequence[KeyPredicate], stack: ExitStack) -> Source:
    """Convert the first sheet whose header passes most `key_tests`, and those with that header."""
    sheets = {name: rows for name, rows in _read_sheets(source).items() if rows}
    require(sheets, f"{source} is empty; export it again.")

    def score_row(row: list[Any]) -> tuple[int, bool]:
        key_count = sum(any(is_key(str(cell)) for cell in row) for is_key in key_tests)
        return key_count, sum(map(bool, row)) > 1

    headers = {name: max(x[:MAX_LEADING_ROW_COUNT], key=score_row) for name, x in sheets.items()}
    header = max(headers.values(), key=score_row)
    names = [name for name in headers if headers[name] == header]
    if len(sheets) > 1:
        logger.info(f"Using the sheet(s) {', '.join(names)} of the {len(sheets)} in {source}.")
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
    writer.writerow(header)
    for name in names:
        rows = sheets[name][sheets[name].index(header) + 1 :]
        writer.writerows(map(_format_cell, row) for row in rows)
    return Source(source.name, write_temporary_file([text.getvalue().encode()], stack), ".csv")
