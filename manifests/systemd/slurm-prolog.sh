#!/bin/bash
# Slurm's Prolog and, if you like, its Epilog. docs/slurm.md has the lines for slurm.conf.
hook=prolog
[[ ${SLURM_SCRIPT_CONTEXT:-} == epilog_slurmd ]] && hook=epilog

# A node without imexd is skipped.
imexd=$(PATH=${PATH:-/usr/bin:/bin}:/usr/local/bin:/opt/imexd/bin command -v imexd) || exit 0
exec "$imexd" slurm "$hook"
