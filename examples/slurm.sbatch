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
#SBATCH --signal=B:USR1@300
set -euo pipefail
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or a restart finds the dead workers' addresses

# Five minutes before the time limit, ask to be requeued. Slurm then sends SIGTERM, as it does on pre-emption, and
# the ranks save and leave. A job that fails or finishes is not requeued.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc_per_node gpu --max_restarts 3 \
  --rdzv_backend c10d --rdzv_endpoint "$head_node:29400" --rdzv_id "$SLURM_JOB_ID" \
  pretrain_electra.py --data "$1" --output_dir "$2" "${@:3}" &
wait $!
