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

# On USR1 (five minutes before the time limit) or TERM (pre-emption), only the tasks are told to stop, and this shell
# waits while they save. If it died, Slurm would kill them; so would srun on a TERM, hence its session of its own.
stop_tasks() { scancel --signal=TERM "$SLURM_JOB_ID" || true; }
out_of_time=
trap 'out_of_time=1; stop_tasks' USR1
trap stop_tasks TERM

# Slurm 22.05 to 23.02 doesn't pass --cpus-per-task on to srun.
setsid --wait srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
  torchrun --nnodes "$SLURM_NNODES" --nproc_per_node gpu --max_restarts 3 \
  --rdzv_backend c10d --rdzv_endpoint "$head_node:29400" --rdzv_id "$SLURM_JOB_ID" \
  pretrain_electra.py --data "$1" --output_dir "$2" "${@:3}" &
step=$!
until wait "$step" || ! kill -0 "$step" 2>/dev/null; do :; done  # a signal cuts `wait` short

# Slurm itself requeues a pre-empted job. One that fails or finishes is not requeued.
if [ -f "$2/FINISHED" ]; then exit 0; fi
if [ -n "$out_of_time" ]; then scontrol requeue "$SLURM_JOB_ID"; else wait "$step"; fi
