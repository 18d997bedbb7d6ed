"""Benchmarks: `python -m bench NAME`, from a checkout."""
