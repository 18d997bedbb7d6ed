"""Benchmarks of time and memory."""

NAMES = ("calls", "year", "counts", "sweep", "frames", "cli", "serving", "layers", "adf", "penalty", "eigh")
