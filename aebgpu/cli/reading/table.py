"""A file whose columns are known, the limits on its size, and what `fit` learns of its form."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aebgpu import memory
from aebgpu.cli.messages import listed, quoted

_MEMORY = memory.total_bytes()
MAXIMA = {"bytes": _MEMORY // 2, "values": _MEMORY // 16, "columns": 100_000, "characters a line": 2**24}


@dataclass
class Form:
    """How the training file was written. The model file keeps it for the files that follow."""

    names: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    has_header: bool | None = None
    missing: list[str] = field(default_factory=list)
    not_missing: list[str] = field(default_factory=list)
    decimals: dict[str, str] = field(default_factory=dict)
    date_orders: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)


class Table:
    """Without a header, columns are called by their position. A binary file gives its `cells` at once."""

    delimiter = ""

    def __init__(self, path: Path, header: Sequence[Any] | None, width: int, cells: Any = None) -> None:
        self.path = path
        self._cells = cells
        self.has_header = header is not None
        self.names = [tidy(str(name)) or f"Unnamed: {i}" for i, name in enumerate(header or range(width))]
        self._positions = defaultdict(list)
        for position, name in enumerate(self.names):
            self._positions[name_key(name)].append(position)
        if repeated := [name for name, times in Counter(self.names).items() if times > 1]:
            cure = "Rename one; if that line is not the header, pass --skip-lines or --no-header."
            raise ValueError(f"{path} has several columns called {quoted(repeated[0])}. {cure}")

    def read(self, as_text: set[int]) -> tuple[Any, dict[int, str]]:
        """A frame of columns by position, indexed for `place`, and the decimal marks of those that were converted."""
        return self._cells, {}

    def position(self, name: str, reserved: Collection[str] = ()) -> int:
        """The column called `name`, or else the only one that differs from it in letter case and is not `reserved`."""
        alike = self._positions.get(name_key(name), [])
        exact = [position for position in alike if self.names[position] == tidy(name)]
        if exact or (len(alike) == 1 and self.names[alike[0]] not in reserved):
            return (exact or alike)[0]
        known = f"Its columns are {listed([*map(quoted, self.names)])}. If those are a title, pass --skip-lines."
        numbered = f"It has no header, so its columns are 0 to {len(self.names) - 1}. If it has one, pass --header."
        raise ValueError(f"{self.path} has no column {quoted(name)}. {known if self.has_header else numbered}")

    def select(self, references: Sequence[str]) -> dict[str, int]:
        """The names and positions of the columns that a user gave by either. A name wins."""
        numbered = {str(position) for position in range(len(self.names))}.difference(self.names)
        positions = (int(text) if text in numbered else self.position(text) for text in references)
        return {self.names[position]: position for position in positions}


def check_limits(path: Path, sizes: dict[str, int]) -> None:
    for unit, size in sizes.items():
        if size > MAXIMA[unit]:
            raise ValueError(f"{path} holds more than {MAXIMA[unit]:,} {unit}, the limit here. Use part of it.")


def tidy(text: str) -> str:
    """Remove differences that nobody sees: outer spaces, no-break spaces and composed or separate accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    return tidy(name).casefold()
