#!/bin/sh
# Gossip over MPI, with a DeepSpeed hostfile:  launch/deepspeed_mpich.sh HOSTFILE --clients 2 ...
hostfile=${1:?give a hostfile, such as launch/hostfile}; shift
# The command is named by its path because this launcher mishandles --module.
exec deepspeed --hostfile "$hostfile" --launcher mpich --force_multi \
    "$(command -v deca-ds)" train --transport mpi "$@"
