"""What every other folder uses: settings, problems, and bounded reading of text and files."""
