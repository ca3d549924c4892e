#!/usr/bin/env bash
# Runs your own script on every node, saves before the time limit or a pre-emption, and resumes when requeued:
#     sbatch examples/slurm.sbatch train.sh
# The script must end in `exec megatron ...`, and must not set NNODES, NODE_RANK or MASTER_ADDR.
# After a pre-emption, the job has only the GraceTime of its partition or QOS (by default 0) plus KillWait.
# Ask your administrator for enough time to save a checkpoint.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append

NOTICE="${NOTICE:-900}" # seconds between SIGTERM and the time limit; must equal the number in --signal
export SWIFT_GUARD_RESUME=auto
export SWIFT_GUARD_GRACE="${SWIFT_GUARD_GRACE:-$((NOTICE * 14 / 15))}"
export NNODES="$SLURM_NNODES" NPROC_PER_NODE="${NPROC_PER_NODE:-8}" MASTER_PORT="${MASTER_PORT:-29500}"
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_ADDR

# Print one field of this job, such as EndTime.
field() { scontrol show job "$SLURM_JOB_ID" | grep -o "\b$1=[^ ]*" | cut -d = -f 2; }

if end="$(date -d "$(field EndTime)" +%s 2>/dev/null)" && ((end - $(date +%s) < 2 * NOTICE)); then
    echo "The job gets SIGTERM $NOTICE s before its time limit, which leaves little or no time to train." \
        "Raise --time, or lower both --signal and NOTICE." >&2
    exit 2
fi
if [[ $(scontrol show partition "$SLURM_JOB_PARTITION") =~ GraceTime=0.*PreemptMode=(REQUEUE|CANCEL) ]]; then
    echo "Warning: unless its QOS has a GraceTime, this job can be pre-empted with no time to save." >&2
fi

# scancel and a pre-emption send SIGTERM to this shell too, while --signal sends it only to srun's tasks.
# The trap keeps this shell alive until the save is over.
signalled=
trap 'signalled=1' TERM
# shellcheck disable=SC2016 # each node expands these itself
srun bash -c 'NODE_RANK="$SLURM_NODEID" exec bash "$@"' node "$@"
code=$?

# Requeue if the job was stopped by SIGTERM (143) or hung (124). Any other failure would probably happen again.
# If this shell got the signal, do nothing: scancel is final, and Slurm requeues a pre-empted job itself.
if [[ ! $signalled && ($code == 143 || $code == 124) && ${SLURM_RESTART_COUNT:-0} -lt 20 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
