"""Asking the installed metadata would slow every start."""

VERSION = "0.3.0"
