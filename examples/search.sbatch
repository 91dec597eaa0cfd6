#!/bin/bash
# A search on part of a shared node:
#
#     sbatch examples/search.sbatch my_search.py
#
# The script needs no arguments to init(): nestune reads the CPUs, memory and GPUs granted below.

#SBATCH --job-name=search
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=32G
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00

set -euo pipefail

# At a site that kills a job by the sum of its processes' resident sets, count memory as the site does.
settings=$(scontrol show config 2>/dev/null || true)
if [[ $settings == *OverMemoryKill* && $settings != *UsePss* && $settings != *NoShare* ]]; then
    export NESTUNE_SUM_RSS=1
fi

# exec, so that SLURM's signals reach the search and not this shell.
exec python "${@:-examples/keras_gpu_grid.py}"
