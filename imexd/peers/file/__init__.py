"""Peers from a nodes file that somebody else writes."""
