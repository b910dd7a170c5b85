"""Stand-ins for NVIDIA's binaries and the API server, for dry-run, tests and benchmarks."""
