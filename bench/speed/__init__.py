"""Benchmarks of time and memory."""

NAMES = ("sweep", "year", "calls", "cli", "layers", "penalty", "eigh")
