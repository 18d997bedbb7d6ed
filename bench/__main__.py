"""Run one benchmark. Each is a module with `run(options) -> list[Table]` and, if it has options, `add_options`."""

import argparse
import importlib
import re
import shlex
import sys

from aebgpu.ops.devices import resolve_device
from bench import accuracy, report, speed

BENCHMARKS = {
    "all": "bench.all",
    **{name: f"bench.speed.{name}" for name in speed.NAMES},
    **{name: f"bench.accuracy.{name}" for name in accuracy.NAMES},
}


def main(arguments: list[str]) -> None:
    chooser = argparse.ArgumentParser(prog="python -m bench")
    chooser.add_argument("name", choices=BENCHMARKS)
    name = chooser.parse_args(arguments[:1]).name
    benchmark = importlib.import_module(BENCHMARKS[name])

    parser = argparse.ArgumentParser(prog=f"python -m bench {name}", description=benchmark.__doc__)
    parser.add_argument("--device", type=resolve_device, default="auto")
    parser.add_argument("--quick", action="store_true", help="a smaller run, for a CPU")
    parser.add_argument("--publish", action="store_true", help="write to bench/results and docs, not to build")
    if hasattr(benchmark, "add_options"):
        benchmark.add_options(parser)
    options = parser.parse_args(arguments[1:])
    place = report.PUBLISHED if options.publish else report.DRAFT
    options.figures = place.pages / "figures"
    options.figures.mkdir(parents=True, exist_ok=True)

    tables = benchmark.run(options)
    if tables:
        print(report.machine(options.device), *(table.markdown() for table in tables), sep="\n\n")
        print("", *(target.verdict() for table in tables for target in table.targets), sep="\n")
        if options.quick:
            print("The targets are meant for a run without --quick.")
        shown = [
            re.sub(r"^.*/(?=.)", "", argument) for argument in arguments if argument != "--publish"
        ]  # no local paths
        report.store(place, name, f"python -m bench {shlex.join(shown)}", options.device, tables)
    report.write_page(place, "Accuracy", accuracy.NAMES)
    report.write_page(place, "Speed", speed.NAMES)
    print(f"\nThe results are in {place.results}, and their pages in {place.pages}.")


if __name__ == "__main__":
    main(sys.argv[1:])
