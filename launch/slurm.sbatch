#!/bin/sh
# One task per GPU:  sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 launch/slurm.sbatch --clients 2 ...
# For --transport mpi, first: export SLURM_MPI_TYPE=pmi2 (or pmix, whichever your MPI library speaks)
#SBATCH --job-name=deca-ds
exec srun --kill-on-bad-exit=1 deca-ds train "$@"
