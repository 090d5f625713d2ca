# Sourced by the other scripts: creates and activates the checkout's virtual environment.
#   PYTHON           the interpreter to build it from (3.15 or later; default python3 or python3.15)
#   SODA_JAX_VENV    its directory (default .venv in the checkout)
#   SODA_JAX_EXTRAS  extras to install besides the script's own, such as sentence-transformers

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SODA_JAX_VENV:-$root/.venv}

is_supported_python() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

# Prints the interpreter to build the environment from, which may be unsupported.
find_python() {
  if [ -z "${PYTHON:-}" ] && ! is_supported_python python3 && is_supported_python python3.15; then
    echo python3.15
  else
    echo "${PYTHON:-python3}"
  fi
}

require_python() {
  if ! is_supported_python "$1"; then
    echo "Error: $1 is not Python 3.15 or later; $2." >&2
    exit 1
  fi
}

# Takes additional extras. Reinstalls only when the extras or the project's metadata changes.
use_environment() {
  local python extras stamp
  extras=$(echo "${1:-} ${SODA_JAX_EXTRAS:-}" | tr , ' ' | xargs | tr ' ' ,)
  stamp=$venv/.installed-$({ echo "$root $extras"; cat "$root/pyproject.toml" "$root/setup.py"; } | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then (
    # Hosts that share a disk install one at a time. A system without flock has no such hosts.
    mkdir -p "$venv"
    if command -v flock >/dev/null; then exec 9>"$venv/.lock"; flock 9; fi
    [ ! -e "$stamp" ] || exit 0
    if [ ! -x "$venv/bin/pip" ]; then
      python=$(find_python)
      require_python "$python" "set PYTHON to one that is"
      "$python" -m venv "$venv"
    fi
    require_python "$venv/bin/python" "delete $venv, and it will be recreated"
    echo "Installing soda-jax into $venv ..." >&2
    "$venv/bin/pip" install --quiet --editable "$root${extras:+[$extras]}" >&2
    touch "$stamp"
  ) fi
  export PATH=$venv/bin:$PATH
}

# Runs a module of benchmarks/ on SODA_JAX_WORKERS cores, without the last two arguments, and then
# once with them. They are `--page FILE`, whose tables only one process may write.
run_in_workers() {
  export PYTHONPATH=$root/benchmarks
  if [ "${SODA_JAX_WORKERS:-1}" -gt 1 ]; then
    seq 0 $((SODA_JAX_WORKERS - 1)) | xargs -P 0 -I {} taskset -c {} python -m "${@:1:$#-2}"
  fi
  python -m "$@"
}
