"""Measurements: `make bench`, `make soak` and `make mutants`."""
