"""Membership in imexd's own DaemonSet, with no controller.

A node takes a slot by writing the slot's Lease, which only one can win, and then claims the slot
in an annotation on its pod. The members are the live pods with a claim. Leases are never renewed:
they remember a node's slot and address while it has no pod.

membership.py watches and writes. The rest is pure: objects.py parses, lease_history.py remembers,
claims.py says who has which slot, and slots.py plans this node's next write.
"""
