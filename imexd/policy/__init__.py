"""What imexd knows about its node, and what follows from that. No I/O, and no clock.

IMEX's parent process is the *holder*. It starts and stops IMEX on the supervisor's orders, and
outlives the supervisor. IMEX is *serving* while it answers READY. The node is *ready* (the probe)
if it is serving, or has no fabric and so needs no IMEX. It is *usable* (the verdict) if it is
serving and nothing that imexd can see would make a job fail.

Read it in this order:

- state.py holds all that is known. Each reading in it has its time (seen.py).
- events/ lists what can happen, and how each event changes the state. answers.py, fabric.py and
  link_health.py add up the readings of `ctl -q`, nvidia-smi and `ctl -N`.
- proofs.py has every reason for which the supervisor stops IMEX; slurm.py those of the hooks.
- decide.py gives the node's phase and the next action, and describe.py turns that into the status.
- memory.py and incidents.py keep what must outlive a supervisor.
"""
