#!/usr/bin/env bash
# Measures speed and published-size accuracy on one NVIDIA GPU, and prints the tables.
#   launch/gpu.sh DATA OUT [PART...]
# DATA is Beauty as `prepare` wrote it, with vectors. Every part stops within 9 minutes; repeat the
# command to resume. The parts, in their default order:
#   speed epochs trials grid methods default tiger_paper
# Exits with 0 if every result exists, 1 if a task failed, and 3 if one is unfinished.
set -euo pipefail
: "${2:?give the data directory and an output directory}"
source "$(dirname "$0")/environment.sh"
use_environment "cuda benchmarks"
python -c 'import jax; print(jax.devices("gpu")[0].device_kind)' >&2
PYTHONPATH=$root/benchmarks exec python -m gpu "$@"
