"""NVIDIA's parts: its binaries, their output and their devices."""
