#!/bin/sh
# One site's part in a job, from the current folder: train or go on, then serve the model to any site that missed the end.
# Arguments are further flags of `deca-ds train`.
set -eu
# A signal to this script alone would not reach the run, which saves when it gets one.
trap 'kill -TERM "$child"; wait "$child" || true; exit 0' TERM INT
deca-ds train --config job.json --site site/site.json --output run --resume "$@" &
child=$!
wait "$child"
trap - TERM INT
exec deca-ds serve run
