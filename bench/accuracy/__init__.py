"""Benchmarks of accuracy and calibration."""

NAMES = (
    "uci",
    "rivals",
    "recipe",
    "batches",
    "classes",
    "mnist",
    "sarcos",
    "tasks",
    "moments",
    "forgetting",
    "conversion",
    "pretrained",
)
