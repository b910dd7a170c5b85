"""The commands. They wire the other packages together."""
