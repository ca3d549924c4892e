#!/usr/bin/env bash
# Runs your own script on every node, saves before the time limit or a pre-emption, and carries on when requeued:
#     sbatch examples/slurm.sbatch train.sh
# The script must end in `exec megatron ...`, and must not set NNODES, NODE_RANK or MASTER_ADDR.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append

export SWIFT_GUARD_RESUME=auto
export SWIFT_GUARD_GRACE=840 # less than the notice in --signal
export NNODES="$SLURM_NNODES" NPROC_PER_NODE=8 MASTER_PORT=29500
MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export MASTER_ADDR

trap : TERM # a pre-emption signals this shell too, and it must outlast the save
# shellcheck disable=SC2016 # each node expands these itself
srun bash -c 'NODE_RANK="$SLURM_NODEID" exec bash "$@"' node "$@"
code=$?

# 143: stopped by SIGTERM. 124: hung. Anything else would probably fail again.
if [[ ($code == 143 || $code == 124) && ${SLURM_RESTART_COUNT:-0} -lt 20 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
