#!/usr/bin/env bash
# Prepares, trains, evaluates and shows recommendations. With no arguments, on synthetic data.
#   launch/train.sh --interactions log.csv --items items.csv --out runs/mine --gin.EPOCHS=20
#   launch/train.sh --help
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment
exec soda-jax pipeline "$@"
