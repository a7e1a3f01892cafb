#!/usr/bin/env bash
# Train with Horovod; with no SCRIPT, on MNIST. See docs/slurm.md.
#   sbatch [--gpus-per-node=N --time=T ...] slurm/horovod.sh [SCRIPT|CONFIG [ARGS...]]
#SBATCH --job-name=itw-horovod
#SBATCH --nodes=2
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60

# Slurm runs a copy of this file, so ask it where the original is.
script=$(squeue --noheader --format=%o --jobs="${SLURM_JOB_ID:?submit this script with sbatch}")
# shellcheck source=slurm/common.sh
source "$(dirname "${script%%.sh *}")/common.sh" horovod "$@"
