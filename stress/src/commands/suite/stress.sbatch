#!/usr/bin/env bash
# A Slurm job: checks every method on the allocation, then times auto beside NCCL.
#
# usage: sbatch --nodes N scripts/stress.sbatch STRESS FOLDER [bench's flags]
#
# It leaves check-N.json and bench-N.json in FOLDER. Both paths must be on a shared file system.
#SBATCH --job-name=symheap
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=2
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

stress=${1:?the path of stress} folder=${2:?a folder for the reports}
shift 2
nodes=$SLURM_JOB_NUM_NODES
mkdir -p "$folder"

# Ranks must see all of their node's GPUs, to map each other's memory.
launch=(srun "--mpi=${SYMHEAP_SLURM_MPI:-pmix}" --gpu-bind=none --cpu-bind=none --kill-on-bad-exit "$stress" --backend cuda)
"${launch[@]}" --method all --simulate-straggler --iters 2 --json "$folder/check-$nodes.json"
"${launch[@]}" bench --compare nccl --json "$folder/bench-$nodes.json" "$@"
