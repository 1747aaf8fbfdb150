#!/bin/sh
# Several hosts, from any one of them:  launch/hostfile.sh HOSTFILE --clients 2 ...
# Needs pdsh, SSH without a password, and the same paths on every host.
hostfile=${1:?give a hostfile, such as launch/hostfile}; shift
# Without the file, deepspeed would quietly run on this host alone.
[ -f "$hostfile" ] || { echo "no such hostfile: $hostfile" >&2; exit 2; }
exec deepspeed --hostfile "$hostfile" --module deca_ds train "$@"
