"""Times every stage through the command line and from Python, at three sizes, beside its peer.

python benchmarks/stages.py DATA [PART ...]

DATA provides the texts. A PART is text, office, beauty or 10x; the default is all.
"""

import argparse
from pathlib import Path

from harness.process import configure_timed_process
lazy from harness.data import LogSize
lazy from harness.flops import measure_peak_flops
lazy from harness.machine import describe_machine
lazy from stage_table import StageTable
lazy from text_embedding import compare_text_embedding

lazy from soda_jax.data.dataset import Dataset

# The counts of users, items and events.
SIZES = {
    "office": (4_905, 2_420, 53_258),
    "beauty": (22_363, 12_101, 198_502),
    "10x": (223_630, 121_010, 1_985_020),
}


def main() -> None:
    parser, all_parts = argparse.ArgumentParser(description=__doc__), ["text", *SIZES]
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=all_parts)
    arguments = parser.parse_args()
    with configure_timed_process() as directory:
        print(describe_machine())
        peak_flops = measure_peak_flops()
        print(f"Matrix products peak at {peak_flops / 1e9:,.0f} GFLOP/s.")
        for part in arguments.parts or all_parts:
            if part == "text":
                compare_text_embedding(Dataset.load(arguments.data).texts, peak_flops)
            else:
                StageTable(LogSize(*SIZES[part]), directory, peak_flops).print_rows()


if __name__ == "__main__":
    main()
