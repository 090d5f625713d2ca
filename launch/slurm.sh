#!/usr/bin/env bash
# Usage: launch/slurm.sh [--dry-run] NODES GPUS_PER_NODE [sbatch options] -- [train.sh flags]
# Submits launch/train.sh with one task per GPU or, with 0 GPUs, per node. For example:
#   launch/slurm.sh 2 8 --time=4:00:00 -- --data data/mine --out runs/mine
set -euo pipefail
source "$(dirname "$0")/cluster.sh"
[[ ${options[0]:-} =~ ^[1-9][0-9]*$ && ${options[1]:-} =~ ^[0-9]+$ ]] || exit_with_usage
node_count=${options[0]} gpu_count=${options[1]}

task_options=(--ntasks-per-node=1) train=(env SODA_JAX_EXTRAS="${SODA_JAX_EXTRAS:-}")
if [ "$gpu_count" -gt 0 ]; then
  task_options=(--ntasks-per-node="$gpu_count" --gpus-per-node="$gpu_count")
  # With JAX_PLATFORMS, an unusable GPU is an error instead of a fallback to the CPU.
  train=(env SODA_JAX_EXTRAS="cuda${SODA_JAX_EXTRAS:+,$SODA_JAX_EXTRAS}"
    JAX_PLATFORMS="${JAX_PLATFORMS:-cuda,cpu}")
fi
train+=("$root/launch/train.sh")
# `--help` installs, once. SIGTERM, at the time limit or on preemption, saves a checkpoint.
job="$(quote_words "${train[@]}" --help) >/dev/null &&"
job+=" $(quote_words srun --kill-on-bad-exit=1 "${train[@]}" ${flags[@]+"${flags[@]}"})"
run_or_print sbatch --job-name=soda-jax --nodes="$node_count" "${task_options[@]}" --exclusive \
  --mem=0 --requeue --open-mode=append --signal=TERM@120 "${options[@]:2}" --wrap="$job"
