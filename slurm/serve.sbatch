#!/bin/bash
# A server on one task for each GPU. It listens on the first node's loopback, unless server.host says otherwise:
#   sbatch --ntasks-per-node=4 --gpus-per-node=4 slurm/serve.sbatch model=m.gguf server.port=8000
#SBATCH --job-name=ggufrun-serve
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append

echo "Serving from $SLURMD_NODENAME. To reach it: ssh -L PORT:127.0.0.1:PORT $SLURMD_NODENAME" >&2
exec srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --kill-on-bad-exit=0 --wait=25 \
    "${PYTHON:-python}" -m launcher task=serve "$@"
