#!/bin/bash
# One visit to a TPU host. It starts the worker unless that is running or has ended, then prints
# the worker's exit status, if any, and its log. Repeating it does no harm, and gcloud may.
# Arguments: LOG-OFFSET RANK PYTHON-VERSION COMMAND...
offset=$1 rank=$2 version=$3
shift 3
marks=${TMPDIR:-/tmp}/pe-research  # Files that tpu_backstop.sh shares with this script.

install() {
  python3 -m zipfile -e snapshot.zip snapshot || return
  # The images' own Python is too old, and uv fetches a newer one.
  PATH=$PATH:$PWD/tools/bin
  command -v uv >/dev/null ||
    python3 -m pip install --quiet --target tools --constraint snapshot/requirements.txt uv || return
  uv venv --quiet --clear --seed --python "$version" venv &&
    uv pip install --quiet --python venv/bin/python --constraint snapshot/requirements.txt \
      --editable './snapshot[tpu,tokenizers,pretrained]' &&
    touch installed
}

# Status 2 makes the launcher give up the whole slice.
work() (
  [[ -e installed ]] || install || install || install || { echo "Cannot install."; exit 2; }
  set_up=$PWD/set_up python=$PWD/venv/bin/python command=("$@" "--rank=$rank")
  PATH=$PWD/venv/bin:$PATH  # For `pip` in the --setup script.
  if ! { cd snapshot && source .launch/setup.sh; }; then
    echo "The --setup script failed."
    # If it has worked here before, it may only have met the outage that ended the worker.
    [[ -e $set_up ]] && exit 69 || exit 2
  fi
  touch "$set_up"
  if [[ ! -e $marks.guarded ]]; then
    echo "Warning: this host cannot delete its slice, should the launcher go away."
    tail --lines=3 "$marks.log"
  fi
  # A host that is not isolated waits for the others, perhaps for ever.
  timeout 300 "$python" -c 'import jax, sys; sys.exit(jax.process_count() != 1)'
  case $? in
    0) exec "$python" -m pe_research "${command[@]}" ;;
    143) exit 143 ;;
    *) echo "JAX did not start as a system of one host. Use --setup to change the TPU_ variables."
       exit 2 ;;
  esac
)

work_once() {
  [[ -e status ]] && return
  work "$@"
  local status=$?
  # The next visit starts the worker again after a signal, as at a reboot or for want of memory,
  # and after 69, which means that the bucket was away or busy.
  echo $status >>endings
  ((status > 128 && $(grep -cvx 69 endings) < 10)) && return
  ((status == 69 && $(grep -cx 69 endings) < 30)) && return
  echo $status >status.new && mv status.new status
}

if [[ $offset == detached ]]; then
  work_once "$@"
else
  touch "$marks.lock"
  status=$(cat status 2>/dev/null)  # Before the log is read, so that its end is not missed.
  [[ $status ]] ||
    setsid --fork flock --nonblock --close "$marks.lock" \
      bash "$0" detached "$rank" "$version" "$@" </dev/null >>log 2>&1
  echo "pe-research status=$status"
  tail --bytes=+$((offset + 1)) log
fi
