#!/bin/sh
# One host:  launch/one_node.sh RANKS --clients 4 --model ... --data ... --output ...
ranks=${1:?give the number of ranks, one per GPU}; shift
exec deepspeed --num_gpus "$ranks" --module deca_ds train "$@"
