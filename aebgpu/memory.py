"""The host memory that this process may use: the machine's, or less in a container or a batch job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
"""By controller, which version 2 of cgroups leaves empty: the limit's file, and the use that cannot be reclaimed."""


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in _cgroups())])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and the use of this process's cgroup, and of each one around it, where there is a limit."""
    for membership in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controller, path = membership.split(":", 2)
        if controller not in _NAMES:
            continue
        limit, use = _NAMES[controller]
        own = _CGROUPS / controller / path.lstrip("/")
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # a container sees only its own folder, and "max" is none
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()), int(statistics.get(use, 0))
