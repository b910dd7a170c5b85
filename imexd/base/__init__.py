"""What every other package builds on: problems, settings, files, child processes."""
