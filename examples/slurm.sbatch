#!/usr/bin/env bash
# Pre-trains over several nodes, and requeues itself until the run is finished.
# Usage: sbatch examples/slurm.sbatch SHARDS RUN [more flags]      (both folders on shared storage)
#SBATCH --job-name=electra
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
shards=$1 run=$2
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or a restart finds the dead workers' addresses

# --max_minutes saves and stops ahead of the time limit. On pre-emption, Slurm's SIGTERM does, and Slurm requeues.
# A failure ends the script here, so that a broken command is not requeued for ever.
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc_per_node gpu --max_restarts 3 \
  --rdzv_backend c10d --rdzv_endpoint "$head_node:29400" --rdzv_id "$SLURM_JOB_ID" \
  pretrain_electra.py --data "$shards" --output_dir "$run" --max_minutes 230 "${@:3}"

[ -f "$run/FINISHED" ] || scontrol requeue "$SLURM_JOB_ID"
