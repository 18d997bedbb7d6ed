"""The one report: tables printed as Markdown, stored as JSON, and gathered on two pages."""

import itertools
import json
import math
import os
import platform
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

import aebgpu

ROOT = Path(__file__).parents[1]
_INTRODUCTION = """# {title}

<!-- This page is written by `python -m bench NAME --publish`. -->

The measured figures, each with its method, command, hardware and versions. [Benchmarks](benchmarks.md) sums them up
and says how to run them."""

Cell = str | int | float | None
Row = dict[str, Cell]


class Place(NamedTuple):
    results: Path
    pages: Path


PUBLISHED = Place(ROOT / "bench" / "results", ROOT / "docs")
DRAFT = Place(ROOT / "build" / "results", ROOT / "build")


class Target(NamedTuple):
    """What we aim for, beside what was measured. Targets are printed in the terminal, and never published."""

    what: str
    figures: float | dict[str, float]
    """One figure, or several named ones, each of which must be within the bounds."""
    least: float = -math.inf
    most: float = math.inf

    def verdict(self) -> str:
        figures = self.figures if isinstance(self.figures, dict) else {"": self.figures}
        limits = {"at least": self.least, "at most": self.most}
        aim = " and ".join(f"{side} {limit:.4g}" for side, limit in limits.items() if math.isfinite(limit))
        misses = [f"{name} {value:.6g}" for name, value in figures.items() if not self.least <= value <= self.most]
        if misses:
            return f"MISSED  {self.what}, {aim}: {'; '.join(miss.strip() for miss in misses)}"
        if not figures:
            return f"not run {self.what}, {aim}"
        ends = dict.fromkeys(f"{end(figures.values()):.4g}" for end in (min, max))
        return f"met     {self.what}, {aim}: {' to '.join(ends)}"


def column(rows: list[Row], heading: str) -> dict[str, float]:
    """The numbers under a heading, each named by its row's first cell and the text that follows that."""
    figures = {}
    for row in rows:
        first, *others = row.values()
        name = [first, *itertools.takewhile(lambda cell: isinstance(cell, str), others)]
        if isinstance(cell := row.get(heading), int | float):
            figures[", ".join(map(_text, name))] = float(cell)
    return figures


@dataclass
class Table:
    title: str
    method: str
    """How the figures were made, in a few sentences."""
    rows: list[Row]
    figure: str | None = None
    """The name of a picture in the figures folder."""
    targets: list[Target] = field(default_factory=list)

    def markdown(self) -> str:
        headings = list(dict.fromkeys(heading for row in self.rows for heading in row))
        lines = [
            headings,
            ["---"] * len(headings),
            *([_text(row.get(heading)) for heading in headings] for row in self.rows),
        ]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        picture = [f"![{self.title}](figures/{self.figure})"] if self.figure else []
        return "\n\n".join([f"### {self.title}", self.method, grid, *picture])


def machine(device: torch.device) -> str:
    """The hardware and the versions behind a result."""
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    vectors = torch.backends.cpu.get_cpu_capability()
    cpu = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()} ({vectors})"
    hardware = f"{torch.cuda.get_device_name(device)}, {cpu}" if device.type == "cuda" else cpu
    libraries = ["torch", "numba", *(["triton"] if device.type == "cuda" else [])]
    versions = ", ".join(f"{library} {metadata.version(library)}" for library in libraries)
    return f"{hardware}; aebgpu {aebgpu.__version__}, Python {platform.python_version()}, {versions}"


def store(place: Place, name: str, command: str, device: torch.device, tables: list[Table]) -> None:
    place.results.mkdir(parents=True, exist_ok=True)
    stored = [{key: value for key, value in vars(table).items() if key != "targets"} for table in tables]
    result = {"command": command, "machine": machine(device), "tables": stored}
    (place.results / f"{name}-{device.type}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def published_rows(name: str, title: str) -> list[Row]:
    """Of a table that was measured on a CPU."""
    tables = _read(PUBLISHED.results / f"{name}-cpu.json")["tables"]
    return next(table["rows"] for table in tables if table["title"] == title)


def write_page(place: Place, title: str, names: tuple[str, ...]) -> None:
    """Gather the stored results of these benchmarks."""
    sections = [_INTRODUCTION.format(title=title)]
    for path in (path for name in names for path in sorted(place.results.glob(f"{name}-*.json"))):
        result = _read(path)
        name, _, device = path.stem.rpartition("-")
        sections += [f"## {name} ({device.upper()})", f"`{result['command']}` on {result['machine']}."]
        sections += [Table(**table).markdown() for table in result["tables"]]
    (place.pages / f"{title.lower()}.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.3g}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell
