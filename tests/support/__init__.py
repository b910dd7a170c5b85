"""The test bed: real Kubernetes parts around simulated nodes. The benchmarks use it too."""
