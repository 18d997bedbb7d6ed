"""Benchmarks of time and memory."""

NAMES = ("sweep", "year", "calls", "cli", "layers", "adf", "penalty", "eigh")
