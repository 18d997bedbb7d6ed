"""The sizes past which the command line refuses a table."""

from pathlib import Path

MAXIMA = {
    "bytes": 50_000_000_000,
    "columns": 100_000,
    "values": 4_000_000_000,
    "categories": 10_000,
    "classes": 1_000,
}


def check_limit(subject: Path | str, size: int, unit: str, cure: str = "Use part of it.") -> None:
    if size > MAXIMA[unit]:
        raise ValueError(f"{subject} has more than {MAXIMA[unit]:,} {unit}, which is the limit. {cure}")
