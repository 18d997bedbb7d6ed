"""Run one benchmark. Each is a module with `run(options) -> list[Table]` and, if it has options, `add_options`."""

import argparse
import importlib
import re
import shlex
import sys
from pathlib import Path

from aebgpu.ops.backend import resolve_device
from bench import report

BENCHMARKS = (
    "all",
    "calls",
    "cli",
    "eigh",
    "layers",
    "mnist",
    "penalty",
    "rivals",
    "sarcos",
    "sweep",
    "tasks",
    "uci",
    "year",
)


def main(arguments: list[str]) -> None:
    chooser = argparse.ArgumentParser(prog="python -m bench")
    chooser.add_argument("name", choices=BENCHMARKS)
    name = chooser.parse_args(arguments[:1]).name
    benchmark = importlib.import_module(f"bench.{name}")

    parser = argparse.ArgumentParser(prog=f"python -m bench {name}", description=benchmark.__doc__)
    parser.add_argument("--device", type=resolve_device, default="auto")
    parser.add_argument("--quick", action="store_true", help="a smaller run, for a CPU")
    parser.add_argument("--figures", type=Path, default=Path("build/figures"), help="where pictures go")
    parser.add_argument("--publish", action="store_true", help="store the result and rewrite docs/benchmarks.md")
    if hasattr(benchmark, "add_options"):
        benchmark.add_options(parser)
    options = parser.parse_args(arguments[1:])
    if options.publish:
        options.figures = report.FIGURES
    options.figures.mkdir(parents=True, exist_ok=True)

    tables = benchmark.run(options)
    print(report.machine(options.device), *(table.markdown() for table in tables), sep="\n\n")
    if options.publish and tables:
        shown = [re.sub(r"^.*/", "", argument) for argument in arguments if argument != "--publish"]  # no local paths
        report.publish(name, f"python -m bench {shlex.join(shown)}", options.device, tables)


if __name__ == "__main__":
    main(sys.argv[1:])
