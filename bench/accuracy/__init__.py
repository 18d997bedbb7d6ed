"""Benchmarks of accuracy and calibration."""

NAMES = (
    "tables",
    "uci",
    "rivals",
    "recipe",
    "batches",
    "classes",
    "gaps",
    "decisions",
    "mnist",
    "sarcos",
    "tasks",
    "moments",
    "forgetting",
    "conversion",
    "pretrained",
)
