"""The typed status, below all that read or write it."""
