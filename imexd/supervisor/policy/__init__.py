"""What imexd knows and what should be. No I/O, and no clock."""
