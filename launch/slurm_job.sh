#!/bin/bash
# One task of the array. It starts in the snapshot. Arguments: PYTHON REVISION COMMAND...
python=$1
export PE_RESEARCH_REVISION=$2 PYTHONPATH=.${PYTHONPATH:+:$PYTHONPATH}
shift 2

# In the background, because bash runs no trap while it waits for a command in the foreground.
"$python" -m pe_research "$@" --rank="$SLURM_ARRAY_TASK_ID" &
sweep=$!
trap 'kill -USR1 $sweep' USR1
trap 'kill -TERM $sweep' TERM
while kill -0 $sweep 2>/dev/null; do wait $sweep; done  # Each signal cuts a wait short.
wait $sweep
status=$?

# 138 follows USR1, the warning of the time limit, and 69 means that a bucket was away or busy.
# Nothing else is requeued here: Slurm does that after a preemption, a cancelled job should stay
# cancelled, and a failure or a mistake, such as a missing GPU, would only repeat.
if ((status == 138 || status == 69)); then
  if ((${SLURM_RESTART_COUNT:-0} < 100)); then
    # Not SLURM_JOB_ID: in the last task, that names the whole array.
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
  else
    echo "Not requeued, after 100 restarts. Launch again to go on." >&2
  fi
fi
exit $status
