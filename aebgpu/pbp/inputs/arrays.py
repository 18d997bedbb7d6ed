"""The caller's arrays: taking them in, reading them a block at a time, and giving back the same kind."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor

Array = np.ndarray | Tensor
Index = slice | np.ndarray
CPU = torch.device("cpu")


class Table(Protocol):
    """Rows of numbers, of which a few at a time can be read as an array or a tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def is_cupy(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "cupy"


def as_table(X: Any) -> Table:
    if sparse.issparse(X):
        return check_array(X, accept_sparse="csr", ensure_all_finite=False, input_name="X")
    return as_array(X, "X")


def as_array(value: Any, name: str, ranks: tuple[int, ...] = (2,)) -> Array:
    """`value` as an array or a tensor of numbers with one of the given ranks, copied only if need be."""
    if is_cupy(value):
        has_negative_strides = min(value.strides, default=0) < 0  # which a tensor cannot have
        value = torch.from_dlpack(value.copy() if has_negative_strides else value)
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor of real numbers, not {value.layout} of {value.dtype}.")
    elif not (type(value) is np.ndarray and value.dtype.kind == "f" and value.ndim in ranks and value.size):
        value = _checked(value, name, ranks)
    if value.ndim not in ranks or 0 in value.shape:
        dimensions = " or ".join(map(str, ranks))
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but needs {dimensions} dimensions, none of them empty."
        )
    return value


def _checked(value: Any, name: str, ranks: tuple[int, ...]) -> np.ndarray:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values. Fill them, for instance with {name}.filled(np.nan).")
    try:
        array = check_array(value, ensure_all_finite=False, ensure_2d=ranks == (2,), input_name=name)
    except ValueError as error:
        if "string" not in str(error):
            raise
        cure = "Pass a DataFrame, whose columns may be text" if name == "X" else "For labels, use PBPClassifier"
        raise ValueError(f"{name} holds strings, not numbers. {cure}.") from error
    if array.dtype == object:
        return np.asarray(array, np.float64)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {array.dtype}, not numbers. Convert it first.")
    return array


def on_host(value: Any) -> Any:
    """A torch or CuPy array as a NumPy array, and anything else as it is."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return value.get() if is_cupy(value) else value


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else np.asarray(value).shape


def device_of(table: Any) -> torch.device | None:
    return table.device if isinstance(table, Tensor) else None


def blocks(rows: int, size: int, device: torch.device = CPU) -> Iterator[slice]:
    """Runs of rows of `size` numbers each: small enough for a CPU's cache, or large enough to fill a GPU."""
    step = max(2 ** (25 if device.type == "cuda" else 19) // size, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def take(table: Table, index: Index, device: torch.device = CPU) -> Tensor:
    """Some rows as a contiguous float32 or float64 tensor, which may share the caller's memory."""
    if isinstance(table, Tensor):
        block = table.detach()[index]
        return block.to(device, torch.float32 if block.dtype == torch.float32 else torch.float64).contiguous()
    rows = table[index]
    if type(rows) is not np.ndarray:
        rows = rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
    dtype = np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64
    return torch.from_numpy(np.require(rows, dtype, ["C", "A", "W"])).to(device)


def unusable(value: float, where: str, name: str) -> ValueError:
    """The error for a value that is NaN, infinite or too large to square."""
    what = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"a value too large to use, {value:g},"
    return ValueError(f"{name} contains {what} in {where} (counting from 0). Drop that row, or mend the value.")


class Form(NamedTuple):
    """How to give results back: as NumPy arrays, or as the caller's kind of device array."""

    device: torch.device | None = None
    dtype: torch.dtype = torch.float64
    cupy: bool = False

    @classmethod
    def of(cls, given: Any, table: Any) -> "Form":
        """`table` is what `as_table` made of `given`."""
        if not isinstance(table, Tensor):
            return cls()
        return cls(table.device, torch.float32 if table.dtype == torch.float32 else torch.float64, is_cupy(given))

    def give(self, result: Tensor) -> Any:
        result = result.to(self.device or CPU, self.dtype if result.is_floating_point() else result.dtype)
        if self.cupy:
            import cupy

            return cupy.from_dlpack(result.contiguous())
        return result.numpy() if self.device is None else result
