#!/usr/bin/env bash
# Trains the papers' methods, and updates their tables in docs/accuracy.md. Run it again to resume.
#   launch/results.sh
#   launch/results.sh --published [METHOD...] [--seeds N]   trains at the published size instead
#   SODA_JAX_DATA     has LETTER's beauty/Beauty.{inter,item}.json and pet/Pet.inter.json
#   SODA_JAX_STUDY    the output directory (default runs/study in the checkout)
#   SODA_JAX_WORKERS  training processes, one per CPU core (default 1, on all devices)
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment
data=${SODA_JAX_DATA:-$root/../shared/data}
out=${SODA_JAX_STUDY:-$root/runs/study}

beauty=(--interactions "$data/beauty/Beauty.inter.json" --items "$data/beauty/Beauty.item.json")
vectors=$data/beauty/Beauty.sentence-t5-base.npy
if [ -e "$vectors" ]; then beauty+=(--vectors "$vectors"); fi
soda-jax prepare "${beauty[@]}" --out "$out/beauty-data"
if [ "${1:-}" = --published ]; then
  PYTHONPATH=$root/benchmarks exec python -m study.published "${@:2}" \
    --out "$out" --beauty "$out/beauty-data"
fi
soda-jax prepare --interactions "$data/pet/Pet.inter.json" --out "$out/pet-data"

run_in_workers study --out "$out" --beauty "$out/beauty-data" --pet "$out/pet-data" "$@" \
  --page "$root/docs/accuracy.md"
