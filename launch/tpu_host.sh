#!/usr/bin/env bash
# What tpu.sh runs on each host. gcloud repeats a command whose connection drops, so a job runs
# detached, and a second `start` with the same JOB_ID only attaches to it.
#   tpu_host.sh start JOB_ID COMMAND...   extracts ~/soda-jax.tgz and runs COMMAND in ~/soda-jax
#   tpu_host.sh attach | stop             acts on the latest job
#   tpu_host.sh train [train.sh flags]    runs train.sh, after installing Python if necessary
set -euo pipefail
jobs_directory=$HOME/soda-jax-jobs
latest=$jobs_directory/latest

exit_with_error() {
  echo "Error: $1" >&2
  exit 1
}

# A job's processes hold its lock. Unlike a process ID, a lock is not reused after a reboot.
is_running() {
  [ -e "$1/lock" ] && ! flock --shared --nonblock "$1/lock" true
}

start_job() (
  job=$1
  mkdir -p "$jobs_directory" "$HOME/soda-jax"
  exec 7>"$jobs_directory/start.lock"
  flock 7
  [ ! -d "$job" ] || exit 0
  if is_running "$latest"; then
    exit_with_error "a job is running on $HOSTNAME; use tpu.sh --attach or tpu.sh --stop."
  fi
  cd "$HOME/soda-jax"
  tar -xzf ../soda-jax.tgz
  mkdir "$job"
  exec </dev/null >"$job/stdout" 2>"$job/stderr" 8>"$job/lock"
  flock 8
  # SIGTERM goes to the whole process group. The trap lets this shell record the exit status.
  setsid bash -c 'trap : TERM; "$@"; echo $? >"$0/status"' "$job" "${@:2}" 7>&- &
  echo $! >"$job/process_group"
  ln -sfn "$job" "$latest"
)

# Prints the job's output until it exits, and exits with its status.
attach_job() {
  flock --shared "$1/lock" true &
  local tail_options=(--lines=+1 --follow --sleep-interval=0.1 --pid=$!)
  tail "${tail_options[@]}" "$1/stdout" &
  tail "${tail_options[@]}" "$1/stderr" >&2 &
  wait
  [ -s "$1/status" ] ||
    exit_with_error "the job on $HOSTNAME was killed; stop it on all hosts, and start it again."
  exit "$(<"$1/status")"
}

# Stock TPU images have an older Python, whose pip can install uv, which downloads a newer one.
install_python() {
  local uv=$HOME/soda-jax-uv/bin/uv
  [ -x "$uv" ] || python3 -m pip install --quiet --target "$HOME/soda-jax-uv" uv >&2 || return
  "$uv" python install --no-bin 3.15 >&2 && "$uv" python find --system --no-project 3.15
}

run_training() {
  source "$(dirname "$0")/environment.sh"
  if [ -z "${PYTHON:-}" ] && ! is_supported_python "$(find_python)"; then
    PYTHON=$(install_python) ||
      exit_with_error "cannot install Python 3.15 on $HOSTNAME; install it there, and set PYTHON."
    export PYTHON
  fi
  exec "$root/launch/train.sh" "$@"
}

case $1 in
  start)
    start_job "$jobs_directory/$2" "${@:3}"
    attach_job "$jobs_directory/$2"
    ;;
  attach | stop)
    [ -d "$latest" ] || exit_with_error "no job has been started on $HOSTNAME; start one first."
    if [ "$1" = stop ] && is_running "$latest"; then kill -- "-$(<"$latest/process_group")"; fi
    attach_job "$(readlink "$latest")"
    ;;
  train) run_training "${@:2}" ;;
esac
