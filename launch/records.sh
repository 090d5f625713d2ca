#!/usr/bin/env bash
# Trains the default recipe on six public datasets, and updates its tables in docs/accuracy.md.
# Run it again to resume. It reads the same variables as results.sh. SODA_JAX_DATA must also contain
# office/Office.{inter,item}.json, movielens_1m/interactions.parquet,
# formats/movielens/ml-latest-small.zip and
# formats/amazon2014/reviews_Musical_Instruments_5.json.gz.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment
# The default sizes itself by the CPU count, and the page's figures are for 2.
export PYTHON_CPU_COUNT=2
run_in_workers records "$@" --data "${SODA_JAX_DATA:-$root/../shared/data}" \
  --out "${SODA_JAX_STUDY:-$root/runs/study}" --page "$root/docs/accuracy.md"
