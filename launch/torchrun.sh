#!/bin/sh
# On each host:  launch/torchrun.sh FIRST_HOST NODES NODE_RANK RANKS_PER_NODE --clients 2 ...
first=${1:?give the first host} nodes=${2:?give the number of hosts} node=${3:?give this node rank}
ranks=${4:?give the number of ranks on this host}; shift 4
exec torchrun --master-addr "$first" --nnodes "$nodes" --node-rank "$node" --nproc-per-node "$ranks" \
    --module -- deca_ds train "$@"
