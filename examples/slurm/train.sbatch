#!/bin/bash
# This script trains on one or more nodes, saves before the time limit, and requeues itself until the run is done.
#
#   sbatch examples/slurm/train.sbatch math-8gpu /shared/runs/math
#   sbatch --nodes=2 examples/slurm/train.sbatch my.toml /shared/runs/big --set train.steps=400
#
# Submit it from an environment that has whyrl. docs/results.md says how far it has been tested.

#SBATCH --job-name=whyrl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

set -u
if (($# < 2)); then
    echo "Usage: sbatch train.sbatch RECIPE OUT [--set KEY=VALUE]..." >&2
    exit 2
fi
recipe=$1 out=$2
shift 2

# The signal comes 900 seconds before the limit, so that an update can finish and a checkpoint can be written.
# By default, torchrun would kill its ranks 30 seconds after passing the signal on.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Rank 0 is on the first node. It runs the loop, the tools, and any vLLM servers that whyrl starts.
# To leave GPUs free for those servers, set RANKS_PER_NODE below the number of GPUs.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# torchrun would give each rank one thread, and an offloaded optimizer steps on the CPU.
ranks=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((SLURM_CPUS_PER_TASK + ranks - 1) / ranks))}
launch=(
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}"
    --master-addr "$first" --master-port $((20000 + SLURM_JOB_ID % 10000))
    -m whyrl train "$recipe" --out "$out" --resume "$@" # --resume also starts a new run
)

# srun runs in the background, because the trap would otherwise wait for it.
# Each node's own shell expands SLURM_NODEID.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun "${launch[@]}" &
step=$!
wait "$step"
status=$?

# A crash, or a run that the guard has stopped, is not requeued.
if ((out_of_time && status)); then
    wait "$step" || scontrol requeue "$SLURM_JOB_ID" # the signal ended the first wait, and not the step
    exit
fi
exit "$status"
