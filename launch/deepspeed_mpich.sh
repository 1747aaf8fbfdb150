#!/bin/sh
# Gossip over MPI, with a DeepSpeed hostfile:  launch/deepspeed_mpich.sh HOSTFILE --clients 2 ...
hostfile=${1:?give a hostfile, such as launch/hostfile}; shift
exec deepspeed --hostfile "$hostfile" --launcher mpich --force_multi \
    --module deca_ds train --transport mpi "$@"
