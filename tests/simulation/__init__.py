"""A whole rack in one process, on a virtual clock. docs/testing.md says what is real in it."""
