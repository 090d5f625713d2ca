#!/usr/bin/env bash
# Usage: launch/tpu.sh [--dry-run] TPU_NAME [gcloud options] -- [train.sh flags]
#        launch/tpu.sh [--dry-run] --attach|--stop TPU_NAME [gcloud options]
# Copies this checkout's files to every host of a Cloud TPU slice, and runs launch/train.sh there:
#   launch/tpu.sh my-slice --zone=europe-west4-b -- --data gs://bucket/data --out gs://bucket/run
# The job outlives the connection. --attach prints the latest job's output until it exits, and
# --stop sends it SIGTERM first. Hosts without Python 3.15 install it, unless PYTHON is set.
set -euo pipefail
source "$(dirname "$0")/cluster.sh"
action=start
if [[ ${options[0]:-} =~ ^--(attach|stop)$ && ${#options[@]} -gt 1 && ${#flags[@]} = 0 ]]; then
  action=${options[0]#--} options=("${options[@]:1}")
fi
[[ ${options[0]:-} =~ ^[a-z] ]] || exit_with_usage
name=${options[0]} gcloud_options=(--worker=all "${options[@]:1}")

host_arguments=("$action")
if [ "$action" = start ]; then
  if ! [[ " ${flags[*]:-}" =~ \ --out[=\ ]gs:// ]]; then
    echo "Error: a slice's hosts share no disk; give --out gs://BUCKET/RUN after --." >&2
    exit 1
  fi
  job_id=$(date -u +%Y%m%d-%H%M%S)-$$
  host_arguments+=("$job_id" env SODA_JAX_EXTRAS="tpu${SODA_JAX_EXTRAS:+,$SODA_JAX_EXTRAS}")
  for variable in PYTHON SODA_JAX_CHECKPOINT_SECONDS SODA_JAX_HEARTBEAT_SECONDS; do
    if [ -n "${!variable:-}" ]; then host_arguments+=("$variable=${!variable}"); fi
  done
  host_arguments+=(launch/tpu_host.sh train "${flags[@]}")
  echo "Ctrl-C only disconnects. To stop the job: $(quote_words "$0" --stop "${options[@]}")" >&2
fi

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
run_or_print tar -czf "$temporary_directory/soda-jax.tgz" -C "$root" --exclude=__pycache__ \
  soda_jax gin_configs launch pyproject.toml setup.py README.md
run_or_print gcloud compute tpus tpu-vm scp "$temporary_directory/soda-jax.tgz" \
  "$name:soda-jax.tgz" "${gcloud_options[@]}"
# Only tpu_host.sh may extract the archive, since a job may be running from the previous files.
command="tar -xzOf soda-jax.tgz launch/tpu_host.sh | bash -s $(quote_words "${host_arguments[@]}")"
# Without keepalives, SSH would not notice a dropped link while the job prints nothing.
run_or_print gcloud compute tpus tpu-vm ssh "$name" "${gcloud_options[@]}" \
  --ssh-flag=-oServerAliveInterval=30 --command="$command"
