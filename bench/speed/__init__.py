"""Benchmarks of time and memory."""

NAMES = ("sweep", "year", "calls", "cli", "serving", "layers", "adf", "penalty", "eigh")
