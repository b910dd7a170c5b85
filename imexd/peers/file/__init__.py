"""Peers from a nodes file that somebody else writes: an operator, or a scheduler for each job.

nodes_file.py checks the file and finds this node's line. source.py reads it whenever it changes.
"""
