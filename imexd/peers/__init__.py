"""Finds out which nodes are in this node's clique, and which slot each has.

A clique is the nodes that share an NVLink fabric. IMEX reads its list of them, the nodes file,
only at its start, and a restart kills jobs. So each node has a numbered slot in that file.
With `names` addressing a line is a fixed host name, and only /etc/hosts changes when peers do.
With `ips` the lines are the addresses, and a new address takes a restart.

A source (model.py) tells the supervisor what it sees, and never decides that IMEX must stop.
file/ reads a nodes file that somebody else writes. cluster.py works through the API server: with
pods/ in imexd's own DaemonSet, or with driver/ under NVIDIA's DRA driver.
"""
