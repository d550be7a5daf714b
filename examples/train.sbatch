#!/usr/bin/env bash
# Checks a job's hosts and links, then trains on them. This file has not been run.
#
#   sbatch examples/train.sbatch train.py --the-scripts --own-flags
#
# Submit it from the environment that has dsx.
#SBATCH --job-name=dsx
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
ranks=(
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID"
  --rdzv-endpoint "$first:$((20000 + SLURM_JOB_ID % 10000))"
)

srun --kill-on-bad-exit torchrun "${ranks[@]}" -m dsx doctor
srun --kill-on-bad-exit dsx run --zero 3 "${ranks[@]}" "$@"
