"""The one report: tables printed as Markdown, stored as JSON, and gathered on the benchmark page."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
_GENERATED = "<!-- Everything below is written by `python -m bench NAME --publish`. -->"

Cell = str | int | float | None


class Place(NamedTuple):
    results: Path
    page: Path


PUBLISHED = Place(ROOT / "bench" / "results", ROOT / "docs" / "benchmarks.md")
DRAFT = Place(ROOT / "build" / "results", ROOT / "build" / "benchmarks.md")


@dataclass
class Table:
    title: str
    method: str
    """How the figures were made and what the target is, in a few sentences."""
    rows: list[dict[str, Cell]]
    figure: str | None = None
    """The name of a picture in the figures folder."""

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [
            columns,
            ["---"] * len(columns),
            *([_text(row.get(column)) for column in columns] for row in self.rows),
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
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def store(place: Place, name: str, command: str, device: torch.device, tables: list[Table]) -> None:
    place.results.mkdir(parents=True, exist_ok=True)
    result = {"command": command, "machine": machine(device), "tables": [asdict(table) for table in tables]}
    (place.results / f"{name}-{device.type}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def write_page(place: Place, names: tuple[str, ...]) -> None:
    """The published page's introduction, and then every stored result."""
    sections = [PUBLISHED.page.read_text(encoding="utf-8").partition(_GENERATED)[0] + _GENERATED]
    for path in (path for name in names for path in sorted(place.results.glob(f"{name}-*.json"))):
        result = json.loads(path.read_text(encoding="utf-8"))
        name, _, device = path.stem.rpartition("-")
        sections += [f"## {name} ({device.upper()})", f"`{result['command']}` on {result['machine']}."]
        sections += [Table(**table).markdown() for table in result["tables"]]
    place.page.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.3g}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell
