"""A model is a tree of frozen records whose leaves are tensors and plain values."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Record = TypeVar("Record")


def map_tensors(record: Record, function: Callable[[Tensor], Tensor]) -> Record:
    """A copy of the tree with `function` applied to each tensor, in a fixed order. Fields `ON_HOST` are skipped."""
    tree: Any = record
    if isinstance(tree, Tensor):
        return function(tree)  # type: ignore[return-value]
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(tree) if field.metadata != ON_HOST]
        return dataclasses.replace(tree, **{name: map_tensors(getattr(tree, name), function) for name in names})
    if isinstance(record, tuple):
        parts = [map_tensors(part, function) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)  # type: ignore[return-value]
    return record


ON_HOST = {"on_host": True}
"""The metadata of a field that no forward pass reads, and that stays on the CPU."""
