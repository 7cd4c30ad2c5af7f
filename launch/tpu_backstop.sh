#!/bin/bash
# The startup script of every TPU host. It needs no launcher: it deletes the slice once no host has
# had a worker or a visit for `patience` seconds. The launcher puts the settings above this line.
# Hosts tell each other that they are in use through `sign`, a file in the bucket that holds a time.
marks=${TMPDIR:-/tmp}/pe-research  # Each visit touches .lock, and a worker holds it.

number() { [[ $1 =~ ^[0-9]+$ ]] && echo "$1" || echo 0; }

has_worker() { [[ -e $marks.lock ]] && ! flock --nonblock 9 9<"$marks.lock"; }

tell() { echo "$1" | timeout 300 gcloud storage cp - "$sign"; }

guard() {
  local used now seen limit
  used=$(date +%s)
  tell "$used"
  while :; do
    # tpu_host.sh warns unless this host's gcloud and service account have seen the resource.
    [[ -e $marks.guarded ]] || { timeout 300 "${describe[@]}" && touch "$marks.guarded"; }
    sleep "$period"
    now=$(date +%s)
    has_worker && seen=$now || seen=$(number "$(stat --format=%Y "$marks.lock" 2>/dev/null)")
    if ((seen > used)); then
      used=$seen
      tell "$used"
    elif ((now - used > patience)); then
      # A sign that cannot be read does not say that the others are idle.
      seen=$(timeout 300 gcloud storage cat "$sign") && limit=$patience || limit=$((12 * patience))
      seen=$(number "$seen")
      ((seen > used)) && used=$seen
      ((now - used > limit)) && timeout 300 "${delete[@]}"
    fi
  done
}

guard </dev/null >>"$marks.log" 2>&1 &  # The boot waits for this script.
