"""Slurm's Prolog and Epilog."""
