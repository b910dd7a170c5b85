#!/bin/bash
# A Slurm Prolog: give IMEX this job's nodes, and hold the job until it is ready with them.
# For jobs that have their nodes to themselves, within one NVLink clique. Needs PrologFlags=Alloc.
set -euo pipefail
PATH=${PATH:-/usr/bin:/bin}:/usr/local/bin:/opt/imexd/bin

nodes_file=${IMEXD_NODES_FILE:-/etc/nvidia-imex/nodes_config.cfg}
deadline=$((SECONDS + ${IMEX_PROLOG_TIMEOUT:-120}))

# Addresses work with every IMEX version. Each node must come to the same list.
draft=$(mktemp "$nodes_file.XXXXXX")
trap 'rm -f "$draft"' EXIT
hosts=$(scontrol show hostnames "${SLURM_JOB_NODELIST:?}")
for host in $hosts; do
    getent ahosts "$host" | awk 'NR == 1 { print $1 }' >>"$draft" ||
        { echo "prolog: $host has no address" >&2; exit 1; }
done
chmod 644 "$draft"
mv "$draft" "$nodes_file"

# imexd keeps the old daemon when it refuses a new file, so being ready is not enough.
until answer=$(imexd probe) && [[ $answer != *"nodes file $nodes_file"* ]]; do
    if ((SECONDS >= deadline)); then
        echo "prolog: IMEX is not ready for job ${SLURM_JOB_ID:-}: $answer" >&2
        exit 1
    fi
    sleep 0.2
done
