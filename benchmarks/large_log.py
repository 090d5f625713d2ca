"""Times `prepare` on a generated, unsorted CSV file of 10 million rows, with dates as text.

python benchmarks/large_log.py
"""

import tempfile
from pathlib import Path

from harness.subprocesses import call_in_subprocess, run_command
lazy import duckdb

ROW_COUNT = 10_000_000


def write_log(path: Path, row_count: int) -> None:
    query = f"""SELECT 'user-' || hash(i, 1) % 1000000 AS user_id,
        'item-' || hash(i, 2) % 200000 AS item_id, 1 + hash(i, 3) % 5 AS rating,
        make_timestamp(CAST(1600000000 + hash(i, 4) % 100000000 AS BIGINT) * 1000000) AS time
        FROM range({row_count}) indices(i)"""
    duckdb.sql(query).write_csv(str(path))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        log, data = Path(directory, "log.csv"), Path(directory, "data")
        call_in_subprocess(write_log, log, ROW_COUNT)
        output, seconds, peak_gb = run_command(
            Path(directory), "prepare", "--interactions", log, "--out", data
        )
        print(f"{output}{log.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, {peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
