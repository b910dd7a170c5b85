"""What the supervisor does to the holder, the files and the reports."""
