#!/bin/sh
# Several hosts without SSH. On each, in any order:  launch/no_ssh.sh HOSTFILE NODE_RANK --clients 2 ...
# NODE_RANK is the host's place in the hostfile, from 0. The ranks meet at the first host.
hostfile=${1:?give a hostfile, such as launch/hostfile} node=${2:?give this node rank}; shift 2
first=$(awk 'NF && $1 !~ /^#/ { print $1; exit }' "$hostfile") || exit
exec deepspeed --hostfile "$hostfile" --no_ssh --node_rank "$node" --master_addr "$first" \
    --module deca_ds train "$@"
