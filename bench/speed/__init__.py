"""Benchmarks of time and memory."""

NAMES = ("calls", "year", "sweep", "frames", "cli", "serving", "layers", "adf", "penalty", "eigh")
