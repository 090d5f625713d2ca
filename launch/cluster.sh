# Sourced by the cluster launchers: splits their arguments, and runs or prints commands.
# Before `--` are `--dry-run` and the arguments of the launcher and its tool; after it, train.sh's.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dry_run= options=() flags=()
while [ $# -gt 0 ]; do
  case $1 in
    --dry-run) dry_run=1 ;;
    --) flags=("${@:2}"); break ;;
    *) options+=("$1") ;;
  esac
  shift
done

exit_with_usage() {
  sed -n 's/^# \{0,1\}//; 2,/^set /{/^set /!p;}' "$0" >&2
  exit 1
}

# Prints the arguments as one line that a shell splits into the same words.
quote_words() {
  local word line=
  for word; do
    [[ $word =~ ^[[:alnum:]_./:=@,+-]+$ ]] || word="'${word//\'/\'\\\'\'}'"
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

run_or_print() {
  if [ -n "$dry_run" ]; then quote_words "$@"; else "$@"; fi
}
