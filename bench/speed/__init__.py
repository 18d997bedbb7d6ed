"""Benchmarks of time and memory."""

NAMES = ("sweep", "year", "calls", "frames", "cli", "serving", "layers", "adf", "penalty", "eigh")
