"""The GPU tests and every speed table, each in its own process. Without a GPU, the CPU's part at its quick size."""

import argparse
import subprocess
import sys

from bench import speed
from bench.report import ROOT, Table


def run(options: argparse.Namespace) -> list[Table]:
    on_gpu = options.device.type == "cuda"
    flags = [
        "--device",
        str(options.device),
        *["--quick"] * (options.quick or not on_gpu),
        *["--publish"] * options.publish,
    ]
    commands = [["bench", name, *flags] for name in speed.NAMES]
    if on_gpu:  # timings of wrong kernels would mean nothing
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--exhaustive"],
            cwd=ROOT,
            check=True,
        )
    failed = [
        command[1] for command in commands if subprocess.run([sys.executable, "-m", *command], cwd=ROOT).returncode
    ]
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")
    return []
