"""NVIDIA's daemon: its files, its process, its control tool and its failures."""
