"""All that can happen to a supervisor. Each event has an `apply` that changes the state.

- node.py: time, the GPUs, the peers and the files
- runs.py: a life of IMEX begins or ends
- running.py: what is learnt of an IMEX that runs
- observed.py: what only `imexd observe` meets
"""
