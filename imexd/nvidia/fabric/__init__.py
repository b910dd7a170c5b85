"""Run nvidia-smi, parse it, and give the verdict."""
