#!/bin/sh
# Gossip over MPI:  launch/mpirun.sh node0:4,node1:4 RANKS --clients 2 ...
hosts=${1:?give HOST:SLOTS,HOST:SLOTS} ranks=${2:?give the number of ranks}; shift 2
exec mpirun -host "$hosts" -n "$ranks" "$(command -v deca-ds)" train --transport mpi "$@"
