"""Benchmarks of accuracy and calibration."""

NAMES = (
    "tables",
    "recipe",
    "uci",
    "rivals",
    "paper",
    "cubic",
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
