#!/bin/bash
# A batch on one task for each GPU. Slurm's options go before the script's name, and ggufrun's keys after it:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 slurm/batch.sbatch model=m.gguf input=in.jsonl output=out.jsonl
#SBATCH --job-name=ggufrun
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append

# Since Slurm 22.05, srun does not inherit --cpus-per-task. The ranks end each other, once they have said why.
exec srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --kill-on-bad-exit=0 --wait=25 \
    "${PYTHON:-python}" -m launcher "$@"
