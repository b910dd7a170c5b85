"""Membership under NVIDIA's DRA driver, side by side with its Go daemon.

The daemons share a list with one row for each node: its address, its index (our slot) and whether
it is ready. tables.py reads and writes the object that has the list, and rows.py interprets it.
The nodes file must equal the Go daemon's (names.py, addresses.py). peer_pods.py adds what only
pods can tell. membership.py puts these together, and keeps this node's row right.
"""
