#!/bin/bash
# sbatch examples/slurm.sbatch SPEC RUN_DIR
# Submit it several times for a run that is longer than the time limit: each job resumes the one before it.
#SBATCH --job-name=tiercel
#SBATCH --dependency=singleton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
set -euo pipefail

gpus_per_node=8
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# At SIGTERM the workers save and stop. By default, torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$gpus_per_node" --max-restarts 10 \
  --rdzv-backend c10d --rdzv-endpoint "$master:29400" --rdzv-id "$SLURM_JOB_ID" \
  -m tiercel_service train "$1" --no-ray --run-dir "$2" \
  --set "workers.count=$((SLURM_JOB_NUM_NODES * gpus_per_node))"
