"""What imexd knows about its node, and what follows from that. No I/O, and no clock.

Read it in this order:

- state.py holds all that is known. Each reading in it has its time (seen.py).
- events.py lists what can happen, and how each event changes the state. answers.py, fabric.py and
  link_health.py add up the readings of `ctl -q`, nvidia-smi and `ctl -N`.
- proofs.py has every reason for which the supervisor stops IMEX; slurm.py those of the hooks.
- decide.py gives the node's phase and the next action, and describe.py turns that into the status.
- memory.py and incidents.py keep what must outlive a supervisor.
"""
