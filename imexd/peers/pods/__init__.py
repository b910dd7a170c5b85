"""Peers from imexd's own pods and Leases."""
